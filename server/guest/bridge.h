/* Copies bytes both ways between two sockets, in process 1, so that ports need no process. */
#pragma once
#include "peer.h"

/* Tells the peer that its request is done, and joins it to the socket. It takes both. */
void bridge_start(Peer *peer, int socket);
size_t bridge_count(void);
