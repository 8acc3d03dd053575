/* Connections from the server. Each carries a hello and one request. */
#pragma once
#include "loop.h"
#include "sha256.h"
#include "wire.h"

typedef struct Peer {
    Watch watch;
    Timer timer;
    /* For the list of strangers, and later for whoever keeps the peer waiting. */
    Link link;
    Incoming request;
    Backlog out;
    enum { PEER_STRANGER, PEER_ASKING, PEER_WAITING, PEER_CLOSING } state;
    bool broken;
    uint32_t heartbeat_ms;
    /* Set by whoever keeps the peer. They are called only from the loop. */
    void *owner;
    void (*writable)(struct Peer *peer);
    void (*gone)(struct Peer *peer);
} Peer;

/* Takes a request. It ends the peer, now or later, with one of the last four calls below. */
typedef void Handler(Peer *peer, Fields *fields);

void peers_serve(int listener, const uint8_t token_hash[DIGEST_SIZE], Handler *handler);
/* Accepts one connection. At the descriptor limit it pauses the listener for a moment. */
int accept_or_pause(Watch *listener, Timer *pause, void (*resume)(Timer *timer));

void peer_send(Peer *peer, FrameType type, const void *data, size_t size);
/* Whether more frames would only pile up. `writable` is called when that is over. */
bool peer_busy(const Peer *peer);
/* Has `writable` called once the loop has given others their turn. */
void peer_yield(Peer *peer);

/* Sends a last frame, whose payload may be NULL, and closes. */
void peer_finish(Peer *peer, FrameType type, const Payload *last);
void peer_fail(Peer *peer, ErrorKind kind, const char *format, ...) PRINTF(3);
/* Fails the peer, and returns true, if its request was malformed. */
bool peer_reject(Peer *peer, const Fields *fields);
/* Frees the peer and returns its socket. */
int peer_detach(Peer *peer);
