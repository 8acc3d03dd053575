/* A command's input. It holds one piece at a time, and further writers wait their turn. */
#include "command.h"

#include <termios.h>

typedef struct {
    const char *id;
    bool has_offset, close;
    uint64_t offset;
    Bytes data;
} Piece;

static Piece take_piece(Fields *fields) {
    Piece piece = {.id = take_text(fields, MAX_ID)};
    piece.has_offset = take_u8(fields);
    piece.offset = take_u64(fields);
    piece.close = take_u8(fields);
    piece.data = take_bytes(fields);
    return piece;
}

static void break_pipe(Input *input) {
    backlog_clear(&input->waiting);
    watch_close(&input->pipe);
}

static void write_pipe(Input *input, Bytes data) {
    if (input->pipe.fd < 0 || !data.size) return;
    if (!backlog_write(&input->waiting, input->pipe.fd, data, (Bytes){0})) break_pipe(input);
}

/* A terminal has no end. Its EOF key hands over a partial line, and on an empty one means the end. */
static void type_end(Input *input) {
    struct termios modes = {0};
    uint8_t key = tcgetattr(input->pipe.fd, &modes) ? 4 : modes.c_cc[VEOF], keys[] = {key, key};
    write_pipe(input, (Bytes){keys, input->mid_line ? 2 : 1});
}

static void update(Input *input) {
    if (input->closed && !input->waiting.size) watch_close(&input->pipe);
    else watch_set(&input->pipe, input->waiting.size ? EPOLLOUT : 0);
}

void input_give(Command *command, Bytes data, bool close) {
    Input *input = &command->input;
    input->offset += data.size;
    if (input->closed) return;
    if (data.size) input->mid_line = !strchr("\r\n", data.data[data.size - 1]);
    write_pipe(input, data);
    if (close && command->terminal) type_end(input);
    input->closed = close;
    update(input);
}

static void accept_piece(Command *command, Peer *peer) {
    Fields fields = incoming_fields(&peer->request);
    Piece piece = take_piece(&fields);
    uint64_t have = command->input.offset, offset = piece.has_offset ? piece.offset : have;
    if (offset > have) {
        peer_fail(peer, ERROR_RANGE, "input.offset %llu is beyond the %llu bytes that the command has",
                  (unsigned long long)offset, (unsigned long long)have);
        return;
    }
    size_t repeated = LEAST(have - offset, piece.data.size);
    input_give(command, (Bytes){piece.data.data + repeated, piece.data.size - repeated}, piece.close);
    Payload *reply = payload();
    put_u64(reply, command->input.offset);
    peer_finish(peer, FRAME_DONE, reply);
}

static void serve_writers(Command *command) {
    EACH(link, &command->input.writers) {
        if (command->input.waiting.size) break;
        accept_piece(command, OWNER(link, Peer, link));
    }
}

static void pipe_ready(Watch *watch, uint32_t events) {
    Command *command = OWNER(watch, Command, input.pipe);
    Input *input = &command->input;
    if (events & (EPOLLERR | EPOLLHUP) || !backlog_flush(&input->waiting, watch->fd)) break_pipe(input);
    update(input);
    serve_writers(command);
}

void input_init(Command *command) {
    command->input.pipe = (Watch){.fd = -1, .ready = pipe_ready};
    list_init(&command->input.writers);
}

void input_abandon(Command *command) {
    break_pipe(&command->input);
    serve_writers(command);
}

void serve_stdin(Peer *peer, Fields *fields) {
    Command *command = command_named(peer, fields, take_piece(fields).id);
    if (!command) return;
    list_append(&command->input.writers, &peer->link);
    serve_writers(command);
}
