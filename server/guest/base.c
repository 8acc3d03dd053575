#include "base.h"

#include <stdarg.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

#ifndef SYS_close_range
#define SYS_close_range 436
#endif

_Alignas(4096) uint8_t scratch[CHUNK];

void list_init(Link *list) {
    list->next = list->previous = list;
}

void list_append(Link *list, Link *member) {
    list_remove(member);
    *member = (Link){.next = list, .previous = list->previous};
    list->previous->next = member;
    list->previous = member;
}

void list_remove(Link *member) {
    if (!member->next) return;
    member->next->previous = member->previous;
    member->previous->next = member->next;
    *member = (Link){0};
}

static uint64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t monotonic_ns(void) {
    return read_clock(CLOCK_MONOTONIC);
}

uint64_t monotonic_ms(void) {
    return monotonic_ns() / 1000000;
}

uint64_t wall_ns(void) {
    return read_clock(CLOCK_REALTIME);
}

bool parse_number(const char *text, uint64_t most, uint64_t *number) {
    *number = 0;
    if (!*text) return false;
    for (; *text; text++) {
        uint64_t digit = (uint64_t)(*text - '0');
        if (digit > 9 || digit > most || *number > (most - digit) / 10) return false;
        *number = *number * 10 + digit;
    }
    return true;
}

bool write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)data + done, size - done);
        if (count < 0 && errno != EINTR) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

ssize_t read_all(int fd, void *data, size_t size) {
    size_t done = 0;
    while (done < size) {
        ssize_t count = read(fd, (char *)data + done, size - done);
        if (count == 0) break;
        if (count < 0 && errno != EINTR) return -1;
        if (count > 0) done += (size_t)count;
    }
    return (ssize_t)done;
}

bool would_block(void) {
    return errno == EAGAIN || errno == EINTR;
}

void set_blocking(int fd, bool blocking) {
    fcntl(fd, F_SETFL, blocking ? 0 : O_NONBLOCK);
}

void close_fd(int *fd) {
    int error = errno;
    if (*fd >= 0) close(*fd);
    *fd = -1;
    errno = error;
}

static void close_between(unsigned first, unsigned last) {
    if (first > last || syscall(SYS_close_range, first, last, 0) == 0) return;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    for (unsigned fd = first; fd <= last && fd < limit.rlim_cur; fd++) close((int)fd);
}

void close_all_except(const int *keep, size_t count) {
    for (int from = 3;;) {
        int next = INT_MAX;
        for (size_t i = 0; i < count; i++)
            if (keep[i] >= from) next = LEAST(next, keep[i]);
        close_between((unsigned)from, (unsigned)next - 1);
        if (next == INT_MAX) return;
        from = next + 1;
    }
}

void die(const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "sandyard-guest: %s\n", message);
    _exit(EXIT_BROKEN);
}
