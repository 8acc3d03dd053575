/* Each direction of a channel may have WINDOW bytes under way, so a stalled one holds up no other. */
#include "relay.h"

#include "address.h"
#include "loop.h"
#include "wire.h"

#define WINDOW MIB
#define ID_SIZE 4

enum { RELAY_OPEN = 1, RELAY_DATA, RELAY_END, RELAY_CLOSE, RELAY_CREDIT, RELAY_READY };

typedef struct {
    Link link;
    Watch socket;
    Backlog waiting;
    uint32_t id;
    /* What we may still send, and what the server has sent and not been credited for. */
    size_t credit, owed;
    bool read_all, told_end, wrote_all;
} Channel;

static const char *guest_address;
static LIST(channels);
static Watch input, output;
static Incoming incoming;
static Backlog outgoing;

static void send_frame(uint8_t type, uint32_t id, const void *data, size_t size) {
    uint8_t head[HEADER_SIZE + ID_SIZE];
    header_write(head, type, ID_SIZE + size);
    for (int i = 0; i < ID_SIZE; i++) head[HEADER_SIZE + i] = (uint8_t)(id >> 8 * i);
    if (!backlog_write(&outgoing, output.fd, (Bytes){head, sizeof head}, (Bytes){data, size})) _exit(0);
    if (outgoing.size) watch_set(&output, EPOLLOUT);
}

static void remove_channel(Channel *channel) {
    watch_close(&channel->socket);
    backlog_clear(&channel->waiting);
    list_remove(&channel->link);
    free(channel);
}

/* What the guest sent before it stopped reading must still arrive, so the channel stays. */
static void stop_writing(Channel *channel) {
    backlog_clear(&channel->waiting);
    channel->wrote_all = true;
}

static void update(Channel *channel) {
    if (!channel->waiting.size && channel->told_end && !channel->wrote_all) {
        shutdown(channel->socket.fd, SHUT_WR);
        channel->wrote_all = true;
    }
    if (channel->read_all && channel->wrote_all) {
        send_frame(RELAY_CLOSE, channel->id, NULL, 0);
        remove_channel(channel);
        return;
    }
    size_t delivered = channel->owed - (channel->waiting.size - channel->waiting.sent);
    if (delivered >= WINDOW / 4) {
        Payload *credit = payload();
        put_u32(credit, (uint32_t)delivered);
        send_frame(RELAY_CREDIT, channel->id, credit->data, credit->size);
        channel->owed -= delivered;
    }
    bool reading = !channel->read_all && channel->credit && !outgoing.size;
    watch_set(&channel->socket, (reading ? EPOLLIN : 0) | (channel->waiting.size ? EPOLLOUT : 0));
}

static void channel_ready(Watch *watch, uint32_t events UNUSED) {
    Channel *channel = OWNER(watch, Channel, socket);
    if (!backlog_flush(&channel->waiting, watch->fd)) stop_writing(channel);
    if (watch->events & EPOLLIN) {
        ssize_t count = read(watch->fd, scratch, LEAST(channel->credit, CHUNK));
        if (count > 0) {
            channel->credit -= (size_t)count;
            send_frame(RELAY_DATA, channel->id, scratch, (size_t)count);
        } else if (!count || !would_block()) {
            channel->read_all = true;
            send_frame(RELAY_END, channel->id, NULL, 0);
        }
    }
    update(channel);
}

static void open_channel(uint32_t id) {
    int fd = address_connect(guest_address);
    Channel *channel = fd < 0 ? NULL : calloc(1, sizeof *channel);
    if (!channel) {
        close_fd(&fd);
        send_frame(RELAY_CLOSE, id, NULL, 0);
        return;
    }
    *channel = (Channel){.socket = {.fd = fd, .ready = channel_ready}, .id = id, .credit = WINDOW};
    list_append(&channels, &channel->link);
    update(channel);
}

static void apply(Channel *channel, uint8_t type, Fields *fields) {
    if (type == RELAY_CLOSE) {
        remove_channel(channel);
        return;
    }
    if (type == RELAY_END) channel->told_end = true;
    if (type == RELAY_CREDIT) channel->credit += take_u32(fields);
    if (type == RELAY_DATA) {
        Bytes data = {fields->at, fields->left};
        if ((channel->owed += data.size) > WINDOW) die("the server overran a channel");
        if (!channel->wrote_all && !backlog_write(&channel->waiting, channel->socket.fd, data, (Bytes){0}))
            stop_writing(channel);
    }
    update(channel);
}

static void input_ready(Watch *watch UNUSED, uint32_t events UNUSED) {
    Progress progress = incoming_read(&incoming, input.fd, ID_SIZE + CHUNK);
    if (progress == INCOMING_BROKEN) _exit(0);
    if (progress == INCOMING_PARTIAL) return;
    Fields fields = incoming_fields(&incoming);
    uint8_t type = header_type(incoming.header);
    uint32_t id = take_u32(&fields);
    if (type == RELAY_READY) send_frame(RELAY_READY, PROTOCOL_VERSION, NULL, 0);
    if (type == RELAY_OPEN) open_channel(id);
    for (Link *link = channels.previous; type != RELAY_OPEN && link != &channels; link = link->previous) {
        if (OWNER(link, Channel, link)->id != id) continue;
        apply(OWNER(link, Channel, link), type, &fields);
        break;
    }
    incoming_reset(&incoming);
}

static void output_ready(Watch *watch UNUSED, uint32_t events UNUSED) {
    if (!backlog_flush(&outgoing, output.fd)) _exit(0);
    if (outgoing.size) return;
    watch_set(&output, 0);
    EACH(link, &channels) update(OWNER(link, Channel, link));
}

void relay(const char *address) {
    guest_address = address;
    signal(SIGPIPE, SIG_IGN);
    loop_init();
    input = (Watch){.fd = STDIN_FILENO, .ready = input_ready};
    output = (Watch){.fd = STDOUT_FILENO, .ready = output_ready};
    for (int fd = 0; fd < 2; fd++) {
        set_blocking(fd, false);
        fcntl(fd, F_SETPIPE_SZ, CHUNK);
    }
    watch_set(&input, EPOLLIN);
    if (!input.events) die("the relay needs a pipe or a socket on stdin");
    send_frame(RELAY_READY, PROTOCOL_VERSION, NULL, 0);
    loop_run();
}
