/* Carries a command's output from its pipes into the spool, and from there to its readers. */
#include "command.h"

#include <sys/ioctl.h>

/* How long a command still waits for a reader whose connection broke. */
#define RETURN_MS 5000u
/* How many rounds of frames one reader gets before the others have a turn. */
#define BURST 4

typedef struct {
    Link link;
    Command *command;
    /* NULL once the connection has broken. */
    Peer *peer;
    uint64_t offsets[2];
    bool announced, back_pressure;
    /* It kept the command waiting too long, and is not waited for until it has caught up. */
    bool overdue;
    Timer timer;
} Reader;

/* The bytes that were just read from a pipe, which readers that keep up get without the spool. */
static struct {
    const Stream *stream;
    uint64_t offset;
    size_t size;
} fresh;

static uint64_t patience_ms;
static size_t pressing_readers;

void output_set_patience(uint64_t ms) {
    patience_ms = ms;
}

static void forget(Reader *reader) {
    pressing_readers -= reader->back_pressure;
    timer_cancel(&reader->timer);
    list_remove(&reader->link);
    free(reader);
}

static void lose_patience(Timer *timer) {
    Reader *reader = OWNER(timer, Reader, timer);
    Command *command = reader->command;
    reader->overdue = true;
    if (!reader->peer) forget(reader);
    output_advance(command);
}

/* How much may be read from a pipe now. Readers that hold it up are put on the clock. */
static uint64_t room(Stream *stream) {
    Command *command = stream->command;
    uint64_t window = spools_window(pressing_readers), end = stream->spool.end, needed = UINT64_MAX;
    EACH(link, &command->readers) {
        Reader *reader = OWNER(link, Reader, link);
        if (!reader->back_pressure || reader->overdue) continue;
        uint64_t offset = reader->offsets[stream - command->streams];
        needed = LEAST(needed, offset);
        if (end - offset >= window && !timer_pending(&reader->timer))
            timer_set(&reader->timer, patience_ms, lose_patience);
    }
    stream->spool.needed = needed;
    if (needed >= end) return window;
    return end >= stream->final_size ? CHUNK : window - LEAST(end - needed, window);
}

/* Sends one frame of a stream, if there is anything to send. */
static bool send_piece(Reader *reader, size_t index) {
    Stream *stream = &reader->command->streams[index];
    uint64_t *offset = &reader->offsets[index];
    if (*offset == stream->spool.end || peer_busy(reader->peer)) return false;
    size_t size = LEAST(stream->spool.end - *offset, CHUNK);
    if (fresh.stream == stream && fresh.offset == *offset) {
        size = fresh.size;
    } else {
        fresh.stream = NULL;
        if (*offset < stream->spool.start || !spool_read(&stream->spool, *offset, scratch, size)) {
            Payload *gap = payload();
            put_u8(gap, (uint8_t)index);
            put_u64(gap, stream->spool.start - *offset);
            peer_send(reader->peer, FRAME_GAP, gap->data, gap->size);
            *offset = stream->spool.start;
            return true;
        }
    }
    peer_send(reader->peer, index ? FRAME_STDERR : FRAME_STDOUT, scratch, size);
    *offset += size;
    return true;
}

static void advance(Reader *reader) {
    Command *command = reader->command;
    Stream *streams = command->streams;
    Peer *peer = reader->peer;
    if (!peer || (!command->pid && !command->ended)) return;
    if (!reader->announced) {
        Payload *process = payload();
        command_put(process, command, false);
        peer_send(peer, FRAME_PROCESS, process->data, process->size);
        reader->announced = true;
    }
    for (int round = 0; round < BURST; round++) {
        bool sent = send_piece(reader, 0);
        if (!send_piece(reader, 1) && !sent) break;
        timer_cancel(&reader->timer);
    }
    if (reader->offsets[0] < streams[0].spool.end || reader->offsets[1] < streams[1].spool.end) {
        peer_yield(peer);
        return;
    }
    reader->overdue = false;
    if (reader->offsets[0] == streams[0].final_size && reader->offsets[1] == streams[1].final_size) {
        Payload *result = payload();
        command_put_result(result, command);
        forget(reader);
        peer_finish(peer, FRAME_RESULT, result);
    }
}

void output_advance(Command *command) {
    EACH(link, &command->readers) advance(OWNER(link, Reader, link));
    fresh.stream = NULL;
    for (Stream *stream = command->streams; stream < command->streams + 2; stream++)
        watch_set(&stream->pipe, room(stream) ? EPOLLIN : 0);
}

/* Moves up to `most` bytes from a pipe to the spool. */
static void collect(Stream *stream, size_t most) {
    Spool *spool = &stream->spool;
    size_t size = 0;
    while (size < most && stream->pipe.fd >= 0) {
        ssize_t count = read(stream->pipe.fd, scratch + size, most - size);
        if (count > 0) size += (size_t)count;
        else if (count < 0 && would_block()) break;
        else watch_close(&stream->pipe);
    }
    size = LEAST(size, stream->final_size - spool->end);
    fresh.stream = size ? stream : NULL;
    fresh.offset = spool->end;
    fresh.size = size;
    spool_append(spool, scratch, size);
    /* A descendant can read the pipe too, and so take bytes that were counted. */
    bool dry = size < most && stream->final_size != UINT64_MAX;
    if (dry) stream->final_size = spool->end;
    if (!stream->widened && spool->end >= CHUNK && stream->pipe.fd >= 0) {
        fcntl(stream->pipe.fd, F_SETPIPE_SZ, CHUNK);
        stream->widened = true;
    }
}

static void pipe_ready(Watch *watch, uint32_t events UNUSED) {
    Stream *stream = OWNER(watch, Stream, pipe);
    uint64_t most = room(stream);
    collect(stream, LEAST(most, CHUNK));
    output_advance(stream->command);
}

void output_init(Command *command) {
    list_init(&command->readers);
    for (Stream *stream = command->streams; stream < command->streams + 2; stream++)
        *stream =
            (Stream){.pipe = {.fd = -1, .ready = pipe_ready}, .final_size = UINT64_MAX, .command = command};
}

void output_seal(Command *command) {
    for (Stream *stream = command->streams; stream < command->streams + 2; stream++) {
        int unread = 0;
        /* A terminal cannot say how much it holds, but that is less than this. */
        if (command->terminal) collect(stream, CHUNK / 2);
        else if (stream->pipe.fd >= 0) ioctl(stream->pipe.fd, FIONREAD, &unread);
        stream->final_size = stream->spool.end + (uint64_t)unread;
    }
    fresh.stream = NULL;
    output_advance(command);
}

void output_free(Command *command) {
    EACH(link, &command->readers) forget(OWNER(link, Reader, link));
    for (Stream *stream = command->streams; stream < command->streams + 2; stream++) {
        watch_close(&stream->pipe);
        spool_clear(&stream->spool);
    }
}

static void reader_writable(Peer *peer) {
    output_advance(((Reader *)peer->owner)->command);
}

static void reader_gone(Peer *peer) {
    Reader *reader = peer->owner;
    reader->peer = NULL;
    if (reader->back_pressure && !reader->overdue)
        timer_set(&reader->timer, LEAST(RETURN_MS, patience_ms), lose_patience);
    else forget(reader);
}

Reading take_reading(Fields *fields) {
    Reading reading;
    reading.offsets[0] = take_u64(fields);
    reading.offsets[1] = take_u64(fields);
    reading.back_pressure = take_u8(fields);
    return reading;
}

void output_attach(Command *command, Peer *peer, Reading reading) {
    for (size_t i = 0; i < 2; i++) {
        if (reading.offsets[i] <= command->streams[i].spool.end) continue;
        peer_fail(peer, ERROR_RANGE, "%s_offset %llu is beyond the %llu bytes that the command has written",
                  i ? "stderr" : "stdout", (unsigned long long)reading.offsets[i],
                  (unsigned long long)command->streams[i].spool.end);
        return;
    }
    Reader *reader = calloc(1, sizeof *reader);
    if (!reader) {
        peer_fail(peer, ERROR_EXHAUSTED, "the sandbox is out of memory");
        return;
    }
    EACH(link, &command->readers) {
        Reader *earlier = OWNER(link, Reader, link);
        if (reading.back_pressure && !earlier->peer) forget(earlier);
    }
    *reader = (Reader){.command = command, .peer = peer, .back_pressure = reading.back_pressure};
    memcpy(reader->offsets, reading.offsets, sizeof reader->offsets);
    pressing_readers += reader->back_pressure;
    list_append(&command->readers, &reader->link);
    incoming_reset(&peer->request);
    peer->owner = reader;
    peer->writable = reader_writable;
    peer->gone = reader_gone;
    output_advance(command);
}

void serve_attach(Peer *peer, Fields *fields) {
    const char *id = take_text(fields, MAX_ID);
    Reading reading = take_reading(fields);
    Command *command = command_named(peer, fields, id);
    if (command) output_attach(command, peer, reading);
}
