/* Frames and their fields. docs/guest.md describes the protocol. Numbers here never change. */
#pragma once
#include "base.h"

#define PROTOCOL_VERSION 1
#define HEADER_SIZE 5
#define MAX_HELLO 512
#define MAX_REQUEST (8 * MIB)

typedef enum {
    ASK_HELLO = 1,
    ASK_PING = 2,
    ASK_DEADLINE = 3,
    ASK_REMEMBER = 4,
    ASK_RECALL = 5,
    ASK_EXEC = 16,
    ASK_ATTACH = 17,
    ASK_STDIN = 18,
    ASK_SIGNAL = 19,
    ASK_RESIZE = 20,
    ASK_PROCESSES = 21,
    ASK_DIAL = 32,
    ASK_LISTEN = 33,
    ASK_ACCEPT = 34,
    ASK_UNLISTEN = 35,
    ASK_READ = 48,
    ASK_WRITE = 49,
    ASK_STAT = 50,
    ASK_LIST = 51,
    ASK_MAKE_DIR = 52,
    ASK_MOVE = 53,
    ASK_REMOVE = 54,
    ASK_SET_ATTRIBUTES = 55,
    ASK_READ_TREE = 56,
    ASK_WRITE_TREE = 57,
    ASK_WATCH = 58,

    FRAME_DONE = 128,
    FRAME_ERROR = 129,
    FRAME_HEARTBEAT = 130,
    FRAME_DATA = 131,
    FRAME_PROCESS = 132,
    FRAME_STDOUT = 133,
    FRAME_STDERR = 134,
    FRAME_GAP = 135,
    FRAME_RESULT = 136,
    FRAME_INFO = 137,
    FRAME_ENTRY = 138,
    FRAME_CHANGE = 139,
    FRAME_CALLER = 140,
} FrameType;

typedef enum {
    ERROR_PROTOCOL = 1,
    ERROR_UNSUPPORTED = 2,
    ERROR_INVALID = 3,
    ERROR_NOT_FOUND = 4,
    ERROR_EXISTS = 5,
    ERROR_PRECONDITION = 6,
    ERROR_RANGE = 7,
    ERROR_EXHAUSTED = 8,
    ERROR_FILE = 9,
    ERROR_USER = 10,
} ErrorKind;

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

/* Reads a payload. Past a fault it gives zeros and empty text, so one check at the end is enough. */
typedef struct {
    const uint8_t *at;
    size_t left;
    bool bad;
} Fields;

uint8_t take_u8(Fields *fields);
uint32_t take_u32(Fields *fields);
uint64_t take_u64(Fields *fields);
Bytes take_bytes(Fields *fields);
/* Bytes that end with their only NUL, and have at most `most` before it. */
const char *take_text(Fields *fields, size_t most);
/* Bytes that hold any number of NUL-terminated texts. */
Bytes take_texts(Fields *fields);
/* Returns the next of such texts, or NULL. */
const char *next_text(Bytes *texts);

/* A small payload being written. The largest holds two paths and a name. */
typedef struct {
    size_t size;
    uint8_t data[16 * KIB];
} Payload;

/* Empties and returns the one payload that there is. */
Payload *payload(void);
void put_u8(Payload *to, uint8_t value);
void put_u32(Payload *to, uint32_t value);
void put_u64(Payload *to, uint64_t value);
void put_text(Payload *to, const char *text);
Payload *error_payload(ErrorKind kind, int number, const char *message, const char *path);

void header_write(uint8_t header[HEADER_SIZE], uint8_t type, size_t size);
uint32_t header_size(const uint8_t header[HEADER_SIZE]);
uint8_t header_type(const uint8_t header[HEADER_SIZE]);

/* Collects one frame from a non-blocking descriptor, and never reads past its end. */
typedef struct {
    uint8_t header[HEADER_SIZE];
    size_t have;
    uint8_t *body;
} Incoming;

typedef enum { INCOMING_PARTIAL, INCOMING_WHOLE, INCOMING_BROKEN } Progress;

Progress incoming_read(Incoming *frame, int fd, size_t most);
Fields incoming_fields(const Incoming *frame);
void incoming_reset(Incoming *frame);

/* Bytes that wait for a non-blocking descriptor. It holds no memory while it is empty. */
typedef struct {
    uint8_t *data;
    size_t sent, size;
} Backlog;

bool backlog_add(Backlog *backlog, const void *data, size_t size);
/* Both return false if the descriptor has failed. */
bool backlog_flush(Backlog *backlog, int fd);
bool backlog_write(Backlog *backlog, int fd, Bytes head, Bytes rest);
void backlog_clear(Backlog *backlog);
