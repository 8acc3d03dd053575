#include "address.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_un local;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Returns the address's size, or 0. A TCP address is on the loopback. */
static socklen_t parse(const char *text, Address *address) {
    uint64_t port;
    size_t length = strlen(text);
    memset(address, 0, sizeof *address);
    if (!strncmp(text, "tcp:", 4) && parse_number(text + 4, 65535, &port)) {
        address->v4.sin_family = AF_INET;
        address->v4.sin_port = htons((uint16_t)port);
        address->v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return sizeof address->v4;
    }
    errno = length < sizeof address->local.sun_path ? EINVAL : ENAMETOOLONG;
    if ((*text != '/' && *text != '@') || errno == ENAMETOOLONG) return 0;
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, text, length);
    if (*text == '@') address->local.sun_path[0] = 0;
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
}

static int listen_on(const Address *address, socklen_t size) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->any.sa_family == AF_INET6) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, &address->any, size) || listen(fd, 4096)) close_fd(&fd);
    return fd;
}

int address_listen(const char *text) {
    Address address;
    socklen_t size = parse(text, &address);
    if (!size) return -1;
    if (address.any.sa_family == AF_INET) {
        Address both = {.v6 = {.sin6_family = AF_INET6, .sin6_port = address.v4.sin_port}};
        int fd = listen_on(&both, sizeof both.v6);
        address.v4.sin_addr.s_addr = htonl(INADDR_ANY);
        return fd >= 0 ? fd : listen_on(&address, size);
    }
    if (*text == '/') unlink(text);
    /* The token decides who is served, so the socket's mode need not. */
    mode_t mask = umask(0111);
    int fd = listen_on(&address, size);
    umask(mask);
    return fd;
}

int address_connect(const char *text) {
    Address address;
    socklen_t size = parse(text, &address);
    int fd = size ? socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0) return -1;
    if (connect(fd, &address.any, size)) {
        close_fd(&fd);
        return -1;
    }
    set_blocking(fd, false);
    tune_socket(fd);
    return fd;
}

void tune_socket(int fd) {
    int on = 1;
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on)) {
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 2 * CHUNK);
        return;
    }
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
}
