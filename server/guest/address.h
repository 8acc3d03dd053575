/* Socket addresses, and listening and connecting. Sockets come back non-blocking, or as -1 with errno set. */
#pragma once
#include "wire.h"

#include <netinet/in.h>
#include <sys/un.h>

typedef struct {
    union {
        uint8_t whole[sizeof(struct sockaddr_storage) + 4];
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
} Address;

/* `ip` has 4 or 16 bytes. */
Address address_of(Bytes ip, uint16_t port);
int listen_on(const Address *address);

/* These take an address as the command line gives it: /path, @abstract or tcp:PORT. */
int address_listen(const char *text);
int address_connect(const char *text);

/* Makes a connected socket quick for small frames and for bulk, and has TCP notice a dead peer. */
void tune_socket(int fd);
