#include "spool.h"

#include <sys/mman.h>

#define BLOCK (64 * KIB)
#define SHORT_STREAM KIB
/* So many slots may live in memory once the disk is full. */
#define RESERVE_SLOTS 64

typedef struct {
    uint32_t next_free;
    uint8_t *memory;
} Slot;

#define NO_SLOT UINT32_MAX

static int folder_fd = -1, file = -1;
static uint32_t ring_size, slot_limit, slots_made, slots_in_memory, first_free = NO_SLOT;
static Slot *slots;
/* The spools that hold blocks, least recently written first. */
static LIST(holders);

void spools_init(int place, uint64_t stream_bytes, uint64_t total_bytes) {
    struct stat status;
    if (!fstat(place, &status) && S_ISREG(status.st_mode)) file = place;
    else folder_fd = place;
    slot_limit = (uint32_t)MOST(total_bytes / BLOCK, 16u);
    ring_size = (uint32_t)LEAST(MOST(stream_bytes / BLOCK, 4u), slot_limit / 2);
}

uint64_t spools_window(size_t readers) {
    /* The other half of a stream's share keeps what was sent, for a reader that has to come back. */
    uint64_t blocks = LEAST(ring_size / 2, slot_limit / 4 / MOST(readers, 1u));
    return MOST(blocks * BLOCK, BLOCK / 2);
}

static int open_file(void) {
    if (folder_fd < 0) return memfd_create("spool", MFD_CLOEXEC);
    int fd = openat(folder_fd, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0);
    if (fd >= 0) return fd;
    char name[40];
    snprintf(name, sizeof name, "spool-%llx", (unsigned long long)wall_ns());
    fd = openat(folder_fd, name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0) unlinkat(folder_fd, name, 0);
    return fd;
}

static uint32_t *slot_at(const Spool *spool, uint64_t offset) {
    return &spool->slots[offset / BLOCK % ring_size];
}

static uint64_t block_end(uint64_t offset) {
    return (offset / BLOCK + 1) * BLOCK;
}

static void release(uint32_t *slot) {
    if (*slot == NO_SLOT) return;
    slots[*slot].next_free = first_free;
    first_free = *slot;
    *slot = NO_SLOT;
}

static void drop_oldest(Spool *spool) {
    release(slot_at(spool, spool->start));
    spool->start = LEAST(block_end(spool->start), spool->end);
    if (spool->start == spool->end) list_remove(&spool->link);
}

void spool_clear(Spool *spool) {
    for (uint32_t i = 0; spool->slots && i < ring_size; i++) release(&spool->slots[i]);
    list_remove(&spool->link);
    free(spool->slots);
    free(spool->short_data);
    *spool = (Spool){.start = spool->end, .end = spool->end, .needed = spool->needed};
}

static void evict(void) {
    EACH(link, &holders) {
        Spool *spool = OWNER(link, Spool, link);
        if (LEAST(block_end(spool->start), spool->end) <= spool->needed) {
            drop_oldest(spool);
            return;
        }
    }
    if (holders.next != &holders) drop_oldest(OWNER(holders.next, Spool, link));
}

static uint32_t take_slot(void) {
    if (first_free == NO_SLOT && slots_made < slot_limit) {
        Slot *grown = realloc(slots, (slots_made + 1) * sizeof *slots);
        if (grown) {
            slots = grown;
            slots[slots_made] = (Slot){0};
            return slots_made++;
        }
    }
    if (first_free == NO_SLOT) evict();
    uint32_t slot = first_free;
    if (slot != NO_SLOT) first_free = slots[slot].next_free;
    return slot;
}

static bool store(uint32_t index, size_t at, const uint8_t *data, size_t size) {
    Slot *slot = &slots[index];
    off_t base = (off_t)index * BLOCK;
    if (!slot->memory) {
        if (file < 0) file = open_file();
        if (file >= 0 && pwrite(file, data, size, base + (off_t)at) == (ssize_t)size) return true;
        /* The disk is full. Live on the slots that there are, and on a few more in memory. */
        slot_limit = LEAST(slot_limit, slots_made + RESERVE_SLOTS / 2);
        if (slots_in_memory == RESERVE_SLOTS || !(slot->memory = malloc(BLOCK))) return false;
        slots_in_memory++;
        if (at && pread(file, slot->memory, at, base) != (ssize_t)at) return false;
    }
    memcpy(slot->memory + at, data, size);
    return true;
}

static bool append_to_block(Spool *spool, const uint8_t *data, size_t size) {
    if (!spool->slots) {
        if (!(spool->slots = malloc(ring_size * sizeof *spool->slots))) return false;
        memset(spool->slots, 0xff, ring_size * sizeof *spool->slots);
    }
    if (spool->end / BLOCK - spool->start / BLOCK == ring_size) drop_oldest(spool);
    uint32_t *slot = slot_at(spool, spool->end);
    if (*slot == NO_SLOT) *slot = take_slot();
    if (*slot == NO_SLOT || !store(*slot, spool->end % BLOCK, data, size)) return false;
    list_append(&holders, &spool->link);
    return true;
}

static void append_blocks(Spool *spool, const uint8_t *data, size_t size) {
    while (size) {
        size_t piece = LEAST(size, BLOCK - spool->end % BLOCK);
        bool kept = append_to_block(spool, data, piece);
        spool->end += piece;
        if (!kept) spool_clear(spool);
        data += piece;
        size -= piece;
    }
}

void spool_append(Spool *spool, const uint8_t *data, size_t size) {
    uint8_t *held = spool->short_data;
    size_t held_size = spool->end;
    if (!size) return;
    if (!spool->slots && !spool->start && held_size + size <= SHORT_STREAM) {
        uint8_t *grown = realloc(held, held_size + size);
        if (grown) {
            memcpy(grown + held_size, data, size);
            spool->short_data = grown;
            spool->end += size;
            return;
        }
    }
    if (held) {
        spool->short_data = NULL;
        spool->end = 0;
        append_blocks(spool, held, held_size);
        free(held);
    }
    append_blocks(spool, data, size);
}

bool spool_read(Spool *spool, uint64_t offset, uint8_t *data, size_t size) {
    if (spool->short_data) {
        memcpy(data, spool->short_data + offset, size);
        return true;
    }
    while (size) {
        size_t at = offset % BLOCK, piece = LEAST(size, BLOCK - at);
        uint32_t index = *slot_at(spool, offset);
        if (slots[index].memory) {
            memcpy(data, slots[index].memory + at, piece);
        } else if (pread(file, data, piece, (off_t)index * BLOCK + (off_t)at) != (ssize_t)piece) {
            spool_clear(spool);
            return false;
        }
        offset += piece;
        data += piece;
        size -= piece;
    }
    return true;
}
