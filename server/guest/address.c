#include "address.h"

#include <netinet/tcp.h>

static const uint8_t LOOPBACK[] = {127, 0, 0, 1}, ANYWHERE[16];

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

Address address_of(Bytes ip, uint16_t port) {
    Address address = {.size = ip.size == 4 ? sizeof address.v4 : sizeof address.v6};
    address.any.sa_family = ip.size == 4 ? AF_INET : AF_INET6;
    /* Both families keep the port in the same place. */
    address.v4.sin_port = htons(port);
    if (ip.size == 4) memcpy(&address.v4.sin_addr, ip.data, sizeof address.v4.sin_addr);
    else memcpy(&address.v6.sin6_addr, ip.data, sizeof address.v6.sin6_addr);
    return address;
}

/* A TCP address is on the loopback. */
static bool parse(const char *text, Address *address) {
    uint64_t port;
    size_t length = strlen(text);
    if (!strncmp(text, "tcp:", 4) && parse_number(text + 4, 65535, &port)) {
        *address = address_of((Bytes){LOOPBACK, sizeof LOOPBACK}, (uint16_t)port);
        return true;
    }
    errno = length < sizeof address->local.sun_path ? EINVAL : ENAMETOOLONG;
    if ((*text != '/' && *text != '@') || length >= sizeof address->local.sun_path) return false;
    *address = (Address){.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)};
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, text, length);
    if (*text == '@') address->local.sun_path[0] = 0;
    return true;
}

int listen_on(const Address *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->any.sa_family == AF_INET6) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, &address->any, address->size) || listen(fd, 4096)) close_fd(&fd);
    return fd;
}

int address_listen(const char *text) {
    Address address;
    if (!parse(text, &address)) return -1;
    if (address.any.sa_family == AF_INET) {
        uint16_t port = ntohs(address.v4.sin_port);
        Address both = address_of((Bytes){ANYWHERE, 16}, port), v4 = address_of((Bytes){ANYWHERE, 4}, port);
        int fd = listen_on(&both);
        return fd >= 0 ? fd : listen_on(&v4);
    }
    if (*text == '/') unlink(text);
    /* The token decides who is served, so the socket's mode need not. */
    mode_t mask = umask(0111);
    int fd = listen_on(&address);
    umask(mask);
    return fd;
}

int address_connect(const char *text) {
    Address address;
    int fd = parse(text, &address) ? socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0) return -1;
    if (connect(fd, &address.any, address.size)) {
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
