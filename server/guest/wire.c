#include "wire.h"

#include <sys/uio.h>

static const uint8_t *take(Fields *fields, size_t size) {
    if (size > fields->left) fields->bad = true;
    if (fields->bad) return NULL;
    fields->at += size;
    fields->left -= size;
    return fields->at - size;
}

static uint64_t little_endian(const uint8_t *bytes, size_t size) {
    uint64_t value = 0;
    while (bytes && size--) value = value << 8 | bytes[size];
    return value;
}

uint8_t take_u8(Fields *fields) {
    return (uint8_t)little_endian(take(fields, 1), 1);
}

uint32_t take_u32(Fields *fields) {
    return (uint32_t)little_endian(take(fields, 4), 4);
}

uint64_t take_u64(Fields *fields) {
    return little_endian(take(fields, 8), 8);
}

Bytes take_bytes(Fields *fields) {
    size_t size = take_u32(fields);
    const uint8_t *data = take(fields, size);
    return data ? (Bytes){data, size} : (Bytes){(const uint8_t *)"", 0};
}

const char *take_text(Fields *fields, size_t most) {
    Bytes text = take_bytes(fields);
    if (text.size && text.size - 1 <= most && memchr(text.data, 0, text.size) == text.data + text.size - 1)
        return (const char *)text.data;
    fields->bad = true;
    return "";
}

Bytes take_texts(Fields *fields) {
    Bytes texts = take_bytes(fields);
    if (texts.size && texts.data[texts.size - 1]) {
        fields->bad = true;
        texts.size = 0;
    }
    return texts;
}

const char *next_text(Bytes *texts) {
    if (!texts->size) return NULL;
    const char *text = (const char *)texts->data;
    size_t size = strlen(text) + 1;
    *texts = (Bytes){texts->data + size, texts->size - size};
    return text;
}

Payload *payload(void) {
    static Payload only;
    only.size = 0;
    return &only;
}

static void put_number(Payload *to, uint64_t value, size_t size) {
    for (; size-- && to->size < sizeof to->data; value >>= 8) to->data[to->size++] = (uint8_t)value;
}

void put_u8(Payload *to, uint8_t value) {
    put_number(to, value, 1);
}

void put_u32(Payload *to, uint32_t value) {
    put_number(to, value, 4);
}

void put_u64(Payload *to, uint64_t value) {
    put_number(to, value, 8);
}

void put_text(Payload *to, const char *text) {
    size_t size = strlen(text);
    put_u32(to, (uint32_t)size);
    size = LEAST(size, sizeof to->data - to->size);
    memcpy(to->data + to->size, text, size);
    to->size += size;
}

Payload *error_payload(ErrorKind kind, int number, const char *message, const char *path) {
    Payload *error = payload();
    put_u8(error, kind);
    put_u32(error, (uint32_t)number);
    put_text(error, message);
    put_text(error, path);
    return error;
}

void header_write(uint8_t header[HEADER_SIZE], uint8_t type, size_t size) {
    for (int i = 0; i < 4; i++) header[i] = (uint8_t)(size >> 8 * i);
    header[4] = type;
}

uint32_t header_size(const uint8_t header[HEADER_SIZE]) {
    return (uint32_t)little_endian(header, 4);
}

uint8_t header_type(const uint8_t header[HEADER_SIZE]) {
    return header[4];
}

Progress incoming_read(Incoming *frame, int fd, size_t most) {
    for (;;) {
        ssize_t count;
        if (frame->have < HEADER_SIZE) {
            count = read(fd, frame->header + frame->have, HEADER_SIZE - frame->have);
        } else {
            size_t size = header_size(frame->header), done = frame->have - HEADER_SIZE;
            if (size > most || (!frame->body && !(frame->body = malloc(size + 1)))) return INCOMING_BROKEN;
            if (done == size) return INCOMING_WHOLE;
            count = read(fd, frame->body + done, size - done);
        }
        if (count <= 0) return count < 0 && would_block() ? INCOMING_PARTIAL : INCOMING_BROKEN;
        frame->have += (size_t)count;
    }
}

Fields incoming_fields(const Incoming *frame) {
    return (Fields){.at = frame->body, .left = header_size(frame->header)};
}

void incoming_reset(Incoming *frame) {
    free(frame->body);
    *frame = (Incoming){0};
}

bool backlog_add(Backlog *backlog, const void *data, size_t size) {
    if (!size) return true;
    if (backlog->sent) {
        backlog->size -= backlog->sent;
        memmove(backlog->data, backlog->data + backlog->sent, backlog->size);
        backlog->sent = 0;
    }
    uint8_t *grown = realloc(backlog->data, backlog->size + size);
    if (!grown) return false;
    memcpy(grown + backlog->size, data, size);
    backlog->data = grown;
    backlog->size += size;
    return true;
}

bool backlog_flush(Backlog *backlog, int fd) {
    if (!backlog->size) return true;
    ssize_t count = write(fd, backlog->data + backlog->sent, backlog->size - backlog->sent);
    if (count < 0) return would_block();
    backlog->sent += (size_t)count;
    if (backlog->sent == backlog->size) backlog_clear(backlog);
    return true;
}

bool backlog_write(Backlog *backlog, int fd, Bytes head, Bytes rest) {
    struct iovec parts[] = {{(void *)head.data, head.size}, {(void *)rest.data, rest.size}};
    ssize_t count = backlog->size ? 0 : writev(fd, parts, 2);
    if (count < 0 && !would_block()) return false;
    size_t done = count < 0 ? 0 : (size_t)count;
    for (size_t i = 0; i < 2; i++) {
        size_t skip = LEAST(done, parts[i].iov_len), left = parts[i].iov_len - skip;
        if (left && !backlog_add(backlog, (uint8_t *)parts[i].iov_base + skip, left)) return false;
        done -= skip;
    }
    return true;
}

void backlog_clear(Backlog *backlog) {
    free(backlog->data);
    *backlog = (Backlog){0};
}
