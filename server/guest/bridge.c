#include "bridge.h"

typedef struct Side {
    Watch socket;
    /* What the other side sent, and this one has not yet taken. */
    Backlog waiting;
    bool read_all, wrote_all;
    struct Side *other;
} Side;

static size_t bridges;

size_t bridge_count(void) {
    return bridges;
}

static void stop_writing(Side *side) {
    backlog_clear(&side->waiting);
    side->wrote_all = side->other->read_all = true;
}

static void update(Side *side) {
    Side *sides = LEAST(side, side->other);
    for (side = sides; side < sides + 2; side++) {
        if (side->wrote_all || side->waiting.size || !side->other->read_all) continue;
        shutdown(side->socket.fd, SHUT_WR);
        side->wrote_all = true;
    }
    bool over = sides[0].wrote_all && sides[1].wrote_all;
    for (side = sides; side < sides + 2; side++) {
        bool reading = !side->read_all && !side->other->waiting.size;
        /* A side that has ended its output is still watched for a hang-up, or it would stay for good. */
        uint32_t hang_up = side->wrote_all ? 0 : EPOLLHUP;
        if (over) watch_close(&side->socket);
        else
            watch_set(&side->socket, (reading ? EPOLLIN : 0) | (side->waiting.size ? EPOLLOUT : 0) | hang_up);
    }
    if (!over) return;
    free(sides);
    bridges--;
}

static void side_ready(Watch *watch, uint32_t events) {
    Side *side = OWNER(watch, Side, socket), *other = side->other;
    if (events & (EPOLLHUP | EPOLLERR) || !backlog_flush(&side->waiting, watch->fd)) stop_writing(side);
    if (!side->read_all && !other->waiting.size && events & ~(uint32_t)EPOLLOUT) {
        ssize_t count = read(watch->fd, scratch, CHUNK);
        if (count <= 0) side->read_all = !count || !would_block();
        else if (!backlog_write(&other->waiting, other->socket.fd, (Bytes){scratch, (size_t)count},
                                (Bytes){0}))
            stop_writing(other);
    }
    update(side);
}

void bridge_start(Peer *peer, int socket) {
    Side *sides = calloc(2, sizeof *sides);
    if (!sides) {
        close(socket);
        peer_fail(peer, ERROR_EXHAUSTED, "the sandbox is out of memory");
        return;
    }
    peer_send(peer, FRAME_DONE, NULL, 0);
    sides[0] = (Side){.waiting = peer->out, .other = &sides[1]};
    peer->out = (Backlog){0};
    sides[0].socket = (Watch){.fd = peer_detach(peer), .ready = side_ready};
    sides[1] = (Side){.socket = {.fd = socket, .ready = side_ready}, .other = &sides[0]};
    bridges++;
    update(sides);
}
