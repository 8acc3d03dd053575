#include "keep.h"

#include <sys/mman.h>

#define MAX_KEY 256
/* A mebibyte of values, and room for their keys. */
#define CAPACITY (MIB + 64 * KIB)

/* Remember requests as they arrived, one after another. */
static uint8_t *store;
static size_t used;

/* Returns the whole record of a key, which is empty if there is none. */
static Bytes find(const char *key, Bytes *value) {
    for (Fields fields = {.at = store, .left = used}; fields.left;) {
        const uint8_t *start = fields.at;
        bool same = !strcmp(take_text(&fields, MAX_KEY), key);
        *value = take_bytes(&fields);
        if (same) return (Bytes){start, (size_t)(fields.at - start)};
    }
    return (Bytes){0};
}

static bool map_store(void) {
    void *pages = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return false;
    madvise(pages, CAPACITY, MADV_DONTFORK);
    store = pages;
    return true;
}

void serve_remember(Peer *peer, Fields *fields) {
    const char *key = take_text(fields, MAX_KEY);
    Bytes value = take_bytes(fields);
    if (peer_reject(peer, fields)) return;
    size_t size = (size_t)(fields->at - peer->request.body);
    Bytes old = find(key, &value);
    if (used - old.size + size > CAPACITY || (!store && !map_store())) {
        peer_fail(peer, ERROR_EXHAUSTED, "a sandbox remembers at most 1 MiB");
        return;
    }
    if (old.size) {
        size_t at = (size_t)(old.data - store);
        used -= old.size;
        memmove(store + at, store + at + old.size, used - at);
        explicit_bzero(store + used, old.size);
    }
    memcpy(store + used, peer->request.body, size);
    explicit_bzero(peer->request.body, size);
    used += size;
    peer_finish(peer, FRAME_DONE, NULL);
}

void serve_recall(Peer *peer, Fields *fields) {
    const char *key = take_text(fields, MAX_KEY);
    Bytes value;
    if (peer_reject(peer, fields)) return;
    if (find(key, &value).size) peer_send(peer, FRAME_DATA, value.data, value.size);
    peer_finish(peer, FRAME_DONE, NULL);
}
