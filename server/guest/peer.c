#include "peer.h"

#include "address.h"

#include <stdarg.h>

#define MAX_PEERS 4096
#define MAX_STRANGERS 256
#define HELLO_MS 10000
#define REQUEST_MS 120000

static Watch door;
static Timer door_pause;
static uint8_t expected_hash[DIGEST_SIZE];
static Handler *handle;
static LIST(strangers);
static size_t peer_count, stranger_count;

static void leave_list(Peer *peer) {
    if (peer->state == PEER_STRANGER) stranger_count--;
    list_remove(&peer->link);
}

int peer_detach(Peer *peer) {
    int fd = peer->watch.fd;
    watch_set(&peer->watch, 0);
    timer_cancel(&peer->timer);
    leave_list(peer);
    incoming_reset(&peer->request);
    backlog_clear(&peer->out);
    free(peer);
    peer_count--;
    return fd;
}

static void drop(Peer *peer) {
    if (peer->gone) peer->gone(peer);
    close(peer_detach(peer));
}

static void expire(Timer *timer) {
    drop(OWNER(timer, Peer, timer));
}

void peer_send(Peer *peer, FrameType type, const void *data, size_t size) {
    uint8_t header[HEADER_SIZE];
    header_write(header, type, size);
    if (peer->broken) return;
    if (!backlog_write(&peer->out, peer->watch.fd, (Bytes){header, HEADER_SIZE}, (Bytes){data, size})) {
        /* The caller still holds the peer, so leave it to the loop, which will see a hang-up. */
        peer->broken = true;
        shutdown(peer->watch.fd, SHUT_RDWR);
    }
    if (peer->out.size) peer_yield(peer);
}

bool peer_busy(const Peer *peer) {
    return peer->out.size || peer->broken;
}

void peer_yield(Peer *peer) {
    watch_set(&peer->watch, EPOLLIN | EPOLLOUT);
}

void peer_finish(Peer *peer, FrameType type, const Payload *last) {
    peer->gone = peer->writable = NULL;
    peer_send(peer, type, last ? last->data : NULL, last ? last->size : 0);
    if (!peer->out.size || peer->broken || peer->state == PEER_STRANGER) {
        close(peer_detach(peer));
        return;
    }
    leave_list(peer);
    timer_cancel(&peer->timer);
    peer->state = PEER_CLOSING;
}

void peer_fail(Peer *peer, ErrorKind kind, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    peer_finish(peer, FRAME_ERROR, error_payload(kind, 0, message, ""));
}

bool peer_reject(Peer *peer, const Fields *fields) {
    if (fields->bad) peer_fail(peer, ERROR_INVALID, "the request is malformed or past a limit");
    return fields->bad;
}

static void beat(Timer *timer) {
    Peer *peer = OWNER(timer, Peer, timer);
    if (!peer_busy(peer)) peer_send(peer, FRAME_HEARTBEAT, NULL, 0);
    timer_set(timer, peer->heartbeat_ms, beat);
}

static bool token_matches(Bytes token) {
    uint8_t hash[DIGEST_SIZE], difference = 0;
    sha256(token.data, token.size, hash);
    for (size_t i = 0; i < DIGEST_SIZE; i++) difference |= hash[i] ^ expected_hash[i];
    return !difference;
}

/* Returns false if it has ended the peer. */
static bool greet(Peer *peer) {
    Fields fields = incoming_fields(&peer->request);
    uint32_t version = take_u32(&fields), heartbeat_ms = take_u32(&fields);
    Bytes token = take_bytes(&fields);
    bool known = header_type(peer->request.header) == ASK_HELLO && !fields.bad && token_matches(token);
    explicit_bzero(peer->request.body, header_size(peer->request.header));
    incoming_reset(&peer->request);
    if (!known) {
        peer_fail(peer, ERROR_PROTOCOL, "the token is wrong");
        return false;
    }
    leave_list(peer);
    peer->state = PEER_ASKING;
    if (version != PROTOCOL_VERSION) {
        peer_fail(peer, ERROR_UNSUPPORTED, "this sandbox's guest speaks protocol %d", PROTOCOL_VERSION);
        return false;
    }
    peer->heartbeat_ms = MOST(heartbeat_ms, 10u);
    timer_set(&peer->timer, REQUEST_MS, expire);
    return true;
}

static void read_request(Peer *peer) {
    for (;;) {
        bool stranger = peer->state == PEER_STRANGER;
        Progress progress = incoming_read(&peer->request, peer->watch.fd, stranger ? MAX_HELLO : MAX_REQUEST);
        if (progress == INCOMING_BROKEN) drop(peer);
        if (progress != INCOMING_WHOLE) return;
        if (!stranger) break;
        if (!greet(peer)) return;
    }
    peer->state = PEER_WAITING;
    timer_set(&peer->timer, peer->heartbeat_ms, beat);
    Fields fields = incoming_fields(&peer->request);
    if (peer_count > MAX_PEERS) peer_fail(peer, ERROR_EXHAUSTED, "the sandbox has %d calls open", MAX_PEERS);
    else handle(peer, &fields);
}

static void peer_ready(Watch *watch, uint32_t events) {
    Peer *peer = OWNER(watch, Peer, watch);
    if (peer->state <= PEER_ASKING) {
        read_request(peer);
        return;
    }
    /* Nothing follows a request, so input can only be the end. */
    bool over = events & ~(uint32_t)EPOLLOUT || peer->broken || !backlog_flush(&peer->out, watch->fd);
    if (over || (peer->state == PEER_CLOSING && !peer->out.size)) {
        drop(peer);
    } else if (!peer->out.size) {
        watch_set(watch, EPOLLIN);
        if (peer->writable) peer->writable(peer);
    }
}

int accept_or_pause(Watch *listener, Timer *pause, void (*resume)(Timer *timer)) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        tune_socket(fd);
    } else if (!would_block() && errno != ECONNABORTED) {
        watch_set(listener, 0);
        timer_set(pause, 50, resume);
    }
    return fd;
}

static void reopen_door(Timer *timer UNUSED) {
    watch_set(&door, EPOLLIN);
}

static void door_ready(Watch *watch UNUSED, uint32_t events UNUSED) {
    int fd = accept_or_pause(&door, &door_pause, reopen_door);
    Peer *peer = fd < 0 ? NULL : calloc(1, sizeof *peer);
    if (!peer) {
        close_fd(&fd);
        return;
    }
    /* The server greets at once, so the stranger who has waited longest is the least likely to be it. */
    if (stranger_count == MAX_STRANGERS) drop(OWNER(strangers.next, Peer, link));
    peer_count++;
    stranger_count++;
    list_append(&strangers, &peer->link);
    peer->watch = (Watch){.fd = fd, .ready = peer_ready};
    watch_set(&peer->watch, EPOLLIN);
    timer_set(&peer->timer, HELLO_MS, expire);
    read_request(peer);
}

void peers_serve(int listener, const uint8_t token_hash[DIGEST_SIZE], Handler *handler) {
    memcpy(expected_hash, token_hash, DIGEST_SIZE);
    handle = handler;
    door = (Watch){.fd = listener, .ready = door_ready};
    set_blocking(listener, false);
    watch_set(&door, EPOLLIN);
    if (!door.events) die("the listener is not a socket");
}
