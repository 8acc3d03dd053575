/* What sets the workload apart from the guest: its cgroups, its limits and its memory kills. */
#pragma once
#include "base.h"

#define MAX_CGROUPS 8

/* `oom_fd` may be -1. */
void workload_init(const int *cgroup_fds, size_t count, int oom_fd);
/* In a new child: closes everything but these descriptors and those that joining needs. */
void workload_close_others(const int *keep, size_t count);
/* Moves the caller into the workload. Safe after vfork. Returns false with errno set. */
bool workload_join(void);
/* Finishes what a child could not do for itself before it ran its program. */
void workload_adopt(pid_t pid);
/* Gives the caller the descriptor limit that the guest started with. */
void workload_restore_limits(void);
uint64_t workload_oom_kills(void);
/* Sends SIGKILL to everything below a process, and returns how many were alive. It does not fork. */
size_t kill_descendants(pid_t root);

/* Older gVisor has no subreapers, so a supervisor cannot anchor orphans. There a command's processes inherit
 * a tag in RLIMIT_RSS, which nothing enforces, /proc shows and they cannot change. Elsewhere the tag is zero.
 */
uint64_t workload_new_tag(void);
void workload_take_tag(uint64_t tag);
/* Kills everything that has the tag, and waits a bounded time for that. */
void kill_tagged(uint64_t tag);
