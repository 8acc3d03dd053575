/* Output, addressed by offset. All streams share one unlinked file, in blocks. */
#pragma once
#include "base.h"

typedef struct {
    /* The bytes from `start` up to `end` are kept. */
    uint64_t start, end;
    /* A reader that the command waits for still needs the bytes from here on. */
    uint64_t needed;
    /* A short stream is here, and never touches the disk. */
    uint8_t *short_data;
    /* Otherwise this is a ring of the slots that hold its blocks. */
    uint32_t *slots;
    Link link;
} Spool;

/* `place` is the file, or a folder to make it in. With neither (-1), the file is in memory. */
void spools_init(int place, uint64_t stream_bytes, uint64_t total_bytes);
/* How far each of so many readers may fall behind with none of them losing a byte. */
uint64_t spools_window(size_t readers);

/* Never fails: what cannot be kept is dropped, oldest first. */
void spool_append(Spool *spool, const uint8_t *data, size_t size);
/* Reads bytes that are kept. If it cannot, they no longer are. */
bool spool_read(Spool *spool, uint64_t offset, uint8_t *data, size_t size);
void spool_clear(Spool *spool);
