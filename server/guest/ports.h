/* Connections to the sandbox's loopback, and from it. */
#pragma once
#include "peer.h"

Handler serve_dial, serve_listen, serve_accept, serve_unlisten;
