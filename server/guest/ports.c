#include "ports.h"

#include "address.h"
#include "bridge.h"

#define MAX_PORTS 256
/* The workload's own connections stop at half of this, so that it cannot shut the server out. */
#define MAX_BRIDGES 2048
#define FETCH_MS 30000

typedef struct {
    Watch socket;
    Peer *peer;
    uint16_t port;
    bool tried_v6;
} Dial;

typedef struct {
    Link link;
    Watch listener;
    Timer pause;
    Address address;
    /* Whom callers are announced to, if anyone, and the ticket with which that one can release the port. */
    Peer *server;
    uint64_t ticket;
} Port;

/* A connection from inside that the server has been told of, and has not yet fetched. */
typedef struct {
    Link link;
    Timer timer;
    uint64_t ticket;
    int socket;
} Caller;

static LIST(ports);
static LIST(callers);
static size_t port_count, caller_count;
static uint64_t last_ticket;

static void dial_gone(Peer *peer) {
    Dial *dial = peer->owner;
    watch_close(&dial->socket);
    free(dial);
}

/* Servers that are told to use `localhost` often listen on only one of its two addresses. */
static void dial_next(Dial *dial, int error) {
    static const uint8_t v4[] = {127, 0, 0, 1}, v6[16] = {[15] = 1};
    while (!error || !dial->tried_v6) {
        Address address = address_of(error ? (Bytes){v6, sizeof v6} : (Bytes){v4, sizeof v4}, dial->port);
        dial->tried_v6 = error;
        watch_close(&dial->socket);
        dial->socket.fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (dial->socket.fd >= 0 &&
            (!connect(dial->socket.fd, &address.any, address.size) || errno == EINPROGRESS)) {
            watch_set(&dial->socket, EPOLLOUT);
            return;
        }
        if (!error) error = errno;
    }
    Peer *peer = dial->peer;
    unsigned port = dial->port;
    dial_gone(peer);
    peer_fail(peer, ERROR_PRECONDITION, "nothing accepts connections on port %u in the sandbox (%s)", port,
              strerror(error));
}

static void dial_ready(Watch *watch, uint32_t events UNUSED) {
    Dial *dial = OWNER(watch, Dial, socket);
    int error = 0;
    getsockopt(watch->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) {
        dial_next(dial, dial->tried_v6 ? ECONNREFUSED : error);
        return;
    }
    watch_set(watch, 0);
    tune_socket(watch->fd);
    bridge_start(dial->peer, watch->fd);
    free(dial);
}

void serve_dial(Peer *peer, Fields *fields) {
    uint16_t port = (uint16_t)take_u32(fields);
    if (peer_reject(peer, fields)) return;
    Dial *dial = bridge_count() < MAX_BRIDGES ? malloc(sizeof *dial) : NULL;
    if (!dial) {
        peer_fail(peer, ERROR_EXHAUSTED, "the sandbox has %zu connections open", bridge_count());
        return;
    }
    *dial = (Dial){.socket = {.fd = -1, .ready = dial_ready}, .peer = peer, .port = port};
    peer->owner = dial;
    peer->gone = dial_gone;
    dial_next(dial, 0);
}

static int take_caller(Caller *caller) {
    int socket = caller->socket;
    timer_cancel(&caller->timer);
    list_remove(&caller->link);
    free(caller);
    caller_count--;
    return socket;
}

static void caller_expired(Timer *timer) {
    close(take_caller(OWNER(timer, Caller, timer)));
}

static void send_ticket(Peer *peer, FrameType type, uint64_t ticket) {
    Payload *message = payload();
    put_u64(message, ticket);
    peer_send(peer, type, message->data, message->size);
}

static void resume_port(Timer *timer) {
    watch_set(&OWNER(timer, Port, pause)->listener, EPOLLIN);
}

static void port_ready(Watch *watch, uint32_t events UNUSED) {
    Port *port = OWNER(watch, Port, listener);
    if (port->server && (peer_busy(port->server) || caller_count + bridge_count() >= MAX_BRIDGES / 2)) {
        watch_set(watch, 0);
        timer_set(&port->pause, 50, resume_port);
        return;
    }
    /* With the server away, a caller learns so at once and does not hang. */
    int socket = accept_or_pause(watch, &port->pause, resume_port);
    Caller *caller = socket >= 0 && port->server ? malloc(sizeof *caller) : NULL;
    if (!caller) {
        close_fd(&socket);
        return;
    }
    *caller = (Caller){.ticket = ++last_ticket, .socket = socket};
    caller_count++;
    list_append(&callers, &caller->link);
    timer_set(&caller->timer, FETCH_MS, caller_expired);
    send_ticket(port->server, FRAME_CALLER, caller->ticket);
}

void serve_accept(Peer *peer, Fields *fields) {
    uint64_t ticket = take_u64(fields);
    if (peer_reject(peer, fields)) return;
    EACH(link, &callers) {
        if (OWNER(link, Caller, link)->ticket != ticket) continue;
        bridge_start(peer, take_caller(OWNER(link, Caller, link)));
        return;
    }
    peer_fail(peer, ERROR_NOT_FOUND, "that caller has gone");
}

static void server_gone(Peer *peer) {
    ((Port *)peer->owner)->server = NULL;
}

/* Returns the port that is bound to this address, and binds it if none is. */
static Port *bind_port(const Address *address) {
    EACH(link, &ports) {
        if (!memcmp(&OWNER(link, Port, link)->address, address, sizeof *address))
            return OWNER(link, Port, link);
    }
    errno = EMFILE;
    int fd = port_count < MAX_PORTS ? listen_on(address) : -1;
    Port *port = fd < 0 ? NULL : calloc(1, sizeof *port);
    if (!port) {
        close_fd(&fd);
        return NULL;
    }
    port->listener = (Watch){.fd = fd, .ready = port_ready};
    memcpy(&port->address, address, sizeof *address);
    port_count++;
    list_append(&ports, &port->link);
    watch_set(&port->listener, EPOLLIN);
    return port;
}

void serve_listen(Peer *peer, Fields *fields) {
    uint16_t number = (uint16_t)take_u32(fields);
    Bytes ip = take_bytes(fields);
    fields->bad |= ip.size != 4 && ip.size != 16;
    if (peer_reject(peer, fields)) return;
    Address address = address_of(ip, number);
    Port *port = bind_port(&address);
    if (!port) {
        ErrorKind kind = errno == EADDRINUSE ? ERROR_EXISTS
                         : errno == EMFILE   ? ERROR_EXHAUSTED
                                             : ERROR_PRECONDITION;
        peer_fail(peer, kind, "cannot listen on port %u in the sandbox: %s", number, strerror(errno));
        return;
    }
    if (port->server) peer_finish(port->server, FRAME_DONE, NULL);
    port->server = peer;
    port->ticket = ++last_ticket;
    peer->owner = port;
    peer->gone = server_gone;
    send_ticket(peer, FRAME_DONE, port->ticket);
}

void serve_unlisten(Peer *peer, Fields *fields) {
    uint64_t ticket = take_u64(fields);
    if (peer_reject(peer, fields)) return;
    EACH(link, &ports) {
        Port *port = OWNER(link, Port, link);
        if (port->ticket != ticket) continue;
        if (port->server) peer_finish(port->server, FRAME_DONE, NULL);
        watch_close(&port->listener);
        timer_cancel(&port->pause);
        list_remove(link);
        free(port);
        port_count--;
    }
    peer_finish(peer, FRAME_DONE, NULL);
}
