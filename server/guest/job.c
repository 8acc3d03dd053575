#include "job.h"

#include "place.h"
#include "user.h"
#include "workload.h"

#include <poll.h>
#include <sys/prctl.h>

const char *job_path = "";
void (*job_undo)(void);

static int server;
static uint32_t heartbeat_ms;
static uint64_t beat_due_ms;
static uint8_t gathered[64 * KIB], received[2 * CHUNK];
static size_t gathered_size, received_at, received_size;

static void undo(void) {
    void (*work)(void) = job_undo;
    job_undo = NULL;
    if (work) work();
}

_Noreturn static void abandon(void) {
    undo();
    _exit(0);
}

void job_flush(void) {
    size_t size = gathered_size;
    gathered_size = 0;
    if (!write_all(server, gathered, size)) abandon();
    beat_due_ms = monotonic_ms() + heartbeat_ms;
}

void job_send(FrameType type, const void *data, size_t size) {
    bool large = size > sizeof gathered / 2;
    if (gathered_size + HEADER_SIZE + (large ? 0 : size) > sizeof gathered) job_flush();
    header_write(gathered + gathered_size, type, size);
    gathered_size += HEADER_SIZE;
    if (large) {
        job_flush();
        if (!write_all(server, data, size)) abandon();
    } else if (size) {
        memcpy(gathered + gathered_size, data, size);
        gathered_size += size;
    }
}

void job_progress(void) {
    if (monotonic_ms() < beat_due_ms) return;
    job_send(FRAME_HEARTBEAT, NULL, 0);
    job_flush();
}

void job_wait(int fd) {
    struct pollfd waits[] = {{.fd = fd, .events = POLLIN}, {.fd = server, .events = POLLIN}};
    if (gathered_size) job_flush();
    do {
        poll(waits, 2, (int)LEAST(heartbeat_ms, (uint32_t)INT_MAX));
        if (waits[1].revents) abandon();
        job_progress();
    } while (!waits[0].revents);
}

static const uint8_t *receive(size_t size) {
    if (received_at + size > sizeof received) {
        memmove(received, received + received_at, received_size -= received_at);
        received_at = 0;
    }
    while (received_size - received_at < size) {
        /* A little more than is needed: many small frames in one read, and little to move after a large one.
         */
        size_t most = LEAST(sizeof received, received_at + size + 32 * KIB) - received_size;
        ssize_t count = read(server, received + received_size, most);
        if (count == 0 || (count < 0 && errno != EINTR)) abandon();
        if (count > 0) received_size += (size_t)count;
    }
    received_at += size;
    return received + received_at - size;
}

uint8_t job_receive(Fields *fields) {
    const uint8_t *header = receive(HEADER_SIZE);
    uint8_t type = header_type(header);
    size_t size = header_size(header);
    if (size > CHUNK) job_refuse(ERROR_PROTOCOL, "a frame is too large");
    *fields = (Fields){.at = receive(size), .left = size};
    return type;
}

void job_done(const Payload *reply) {
    job_undo = NULL;
    job_send(FRAME_DONE, reply ? reply->data : NULL, reply ? reply->size : 0);
    job_flush();
    _exit(0);
}

_Noreturn static void end_with_error(ErrorKind kind, int number, const char *message) {
    Payload error = *error_payload(kind, number, message, job_path);
    undo();
    /* A file that is gone takes up its space until it is closed, and the caller may try again at once. */
    close_all_except(&server, 1);
    job_send(FRAME_ERROR, error.data, error.size);
    job_flush();
    /* Closing with input unread would reset the connection, and the error might never be read. */
    shutdown(server, SHUT_WR);
    while (read(server, scratch, CHUNK) > 0) {}
    _exit(0);
}

void job_fail(int number, const char *message) {
    end_with_error(ERROR_FILE, number, message ? message : strerror(number));
}

void job_refuse(ErrorKind kind, const char *message) {
    end_with_error(kind, 0, message);
}

void job_check(const Fields *fields) {
    if (fields->bad) job_refuse(ERROR_INVALID, "the request is malformed or past a limit");
}

int must(int result) {
    if (result < 0) job_fail(errno, NULL);
    return result;
}

void *must_allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) job_fail(ENOMEM, NULL);
    return memory;
}

DIR *open_folder(int parent, const char *name) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder) close_fd(&fd);
    return folder;
}

struct dirent *next_entry(DIR *folder) {
    job_progress();
    for (;;) {
        errno = 0;
        struct dirent *entry = readdir(folder);
        if (!entry && errno && errno != ENOENT) job_fail(errno, NULL);
        if (!entry || (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))) return entry;
    }
}

bool path_join(char *path, const char *name) {
    size_t length = strlen(path);
    bool slash = length && path[length - 1] != '/';
    if (length + slash + strlen(name) >= PATH_MAX) return false;
    if (slash) path[length++] = '/';
    strcpy(path + length, name);
    return true;
}

static void become(const char *name) {
    static User user;
    char message[MAX_USER + 128];
    const char *problem = user_find(name, &user);
    if (!problem && !user_become(&user)) problem = "this sandbox cannot act as that user";
    prctl(PR_SET_DUMPABLE, 0);
    if (!problem) return;
    snprintf(message, sizeof message, "user %s: %s", name, problem);
    job_refuse(ERROR_USER, message);
}

void job_start(Peer *peer, Fields *fields, Job *job) {
    const char *user = take_text(fields, MAX_USER);
    bool confined = take_u8(fields);
    Bytes grants = take_texts(fields);
    const char *path = take_text(fields, PATH_MAX - 1);
    if (peer_reject(peer, fields)) return;
    pid_t pid = fork();
    if (pid < 0) peer_fail(peer, ERROR_EXHAUSTED, "the sandbox is at its limit of processes or memory");
    if (pid > 0) close(peer_detach(peer));
    if (pid) return;

    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    server = peer->watch.fd;
    heartbeat_ms = peer->heartbeat_ms;
    beat_due_ms = monotonic_ms() + heartbeat_ms;
    job_path = path;
    workload_close_others(&server, 1);
    set_blocking(server, true);
    if (!workload_join()) job_refuse(ERROR_EXHAUSTED, "the sandbox is at its limit of processes or memory");
    become(user);
    if (confined) place_confine(grants);
    job(path, fields);
    job_done(NULL);
}
