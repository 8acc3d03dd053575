/* What every file needs: system headers, limits, intrusive lists and a few helpers. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define KIB 1024u
#define MIB (1024u * KIB)
/* The most data that one frame carries. */
#define CHUNK (256 * KIB)
#define EXIT_DEADLINE 124
#define EXIT_BROKEN 125

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define OWNER(pointer, Type, member) ((Type *)(void *)((char *)(pointer) - offsetof(Type, member)))
#define UNUSED __attribute__((unused))
#define PRINTF(at) __attribute__((format(printf, at, at + 1)))

/* A circular list's head or member. A zeroed member is in no list. */
typedef struct Link {
    struct Link *next, *previous;
} Link;

#define LIST(name) Link name = {&name, &name}
/* The body may remove the current member, and no other. */
#define EACH(at, list) \
    for (Link *at = (list)->next, *at##_next = at->next; at != (list); at = at##_next, at##_next = at->next)

void list_init(Link *list);
void list_append(Link *list, Link *member);
void list_remove(Link *member);

/* CHUNK bytes for whoever is running. They do not last until the next event. */
extern uint8_t scratch[CHUNK];

uint64_t monotonic_ms(void);
uint64_t monotonic_ns(void);
uint64_t wall_ns(void);
bool parse_number(const char *text, uint64_t most, uint64_t *number);
bool write_all(int fd, const void *data, size_t size);
/* Reads until `size` bytes or the end. Returns how many, or -1. */
ssize_t read_all(int fd, void *data, size_t size);
bool would_block(void);
void set_blocking(int fd, bool blocking);
/* Closes an open descriptor and forgets it. Leaves errno alone. */
void close_fd(int *fd);
/* Closes every descriptor above 2 that is not listed. */
void close_all_except(const int *keep, size_t count);
_Noreturn void die(const char *format, ...) PRINTF(1);
