/* Socket addresses as the command line gives them: /path, @abstract or tcp:PORT. */
#pragma once
#include "base.h"

/* Both return a non-blocking socket, or -1 with errno set. */
int address_listen(const char *address);
int address_connect(const char *address);

/* Makes a connected socket quick for small frames and for bulk, and has TCP notice a dead peer. */
void tune_socket(int fd);
