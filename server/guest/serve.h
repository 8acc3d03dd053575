/* Process 1: set-up, signals, the deadline, and which code takes each request. */
#pragma once
#include "sha256.h"
#include "workload.h"

#define MAX_FOLDERS 64

typedef struct {
    uint8_t token_hash[DIGEST_SIZE];
    bool has_token_hash, make_tmp;
    const char *listen, *spool, *owner;
    int listen_fd, spool_fd, oom_fd, ready_fd, cgroup_fds[MAX_CGROUPS];
    size_t cgroup_count, folder_count;
    uint64_t stream_bytes, total_bytes, patience_ms, deadline_ms;
    struct {
        const char *path;
        /* Whether it goes to the owner even if it was there. */
        bool always_own;
    } folders[MAX_FOLDERS];
} Options;

_Noreturn void serve(const Options *options);
