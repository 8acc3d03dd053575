#include "workload.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define GUEST_DESCRIPTORS 32768u
#define FIRST_TAG (1ull << 50)
/* Columns of /proc/PID/stat. */
#define GROUP_COLUMN 5
#define RSS_LIMIT_COLUMN 25

static int cgroups[MAX_CGROUPS], oom_events = -1;
static size_t cgroup_count;
static struct rlimit first_limit;
static uint64_t next_tag;

void workload_init(const int *cgroup_fds, size_t count, int oom_fd) {
    memcpy(cgroups, cgroup_fds, count * sizeof *cgroups);
    cgroup_count = count;
    /* Without subreapers, gVisor still accepts the one value that changes nothing, so try both. */
    if (prctl(PR_SET_CHILD_SUBREAPER, 0) || prctl(PR_SET_CHILD_SUBREAPER, 1)) next_tag = FIRST_TAG;
    oom_events = oom_fd;
    if (oom_events < 0) oom_events = open("/sys/fs/cgroup/memory.events", O_RDONLY | O_CLOEXEC);
    if (oom_events < 0) oom_events = open("/sys/fs/cgroup/memory/memory.oom_control", O_RDONLY | O_CLOEXEC);
    getrlimit(RLIMIT_NOFILE, &first_limit);
    struct rlimit own = {LEAST(first_limit.rlim_max, GUEST_DESCRIPTORS), first_limit.rlim_max};
    setrlimit(RLIMIT_NOFILE, &own);
}

uint64_t workload_new_tag(void) {
    return next_tag ? next_tag++ : 0;
}

/* From here on, a call that sets RLIMIT_RSS succeeds and changes nothing. gVisor runs one architecture only.
 * The kernel's filter types are spelt out, since not every C library comes with its headers. */
static void lock_tag(void) {
    enum { LOAD = 0x20, IF_EQUAL = 0x15, RETURN = 0x06, FILTER_MODE = 2, SKIP = 0x50000, ALLOW = 0x7fff0000 };
    enum { CALL = 0, FIRST = 16, SECOND = 24, THIRD = 32, HIGH_HALF = 4 };
    static const struct {
        uint16_t code;
        uint8_t if_true, if_false;
        uint32_t value;
    } steps[] = {
        {LOAD, 0, 0, CALL},
        {IF_EQUAL, 0, 2, SYS_setrlimit},
        {LOAD, 0, 0, FIRST},
        {IF_EQUAL, 7, 8, RLIMIT_RSS},
        {IF_EQUAL, 0, 7, SYS_prlimit64},
        {LOAD, 0, 0, SECOND},
        {IF_EQUAL, 0, 5, RLIMIT_RSS},
        {LOAD, 0, 0, THIRD}, /* With no new limit, it only reads. */
        {IF_EQUAL, 0, 2, 0},
        {LOAD, 0, 0, THIRD + HIGH_HALF},
        {IF_EQUAL, 1, 0, 0},
        {RETURN, 0, 0, SKIP},
        {RETURN, 0, 0, ALLOW},
    };
    struct {
        uint16_t count;
        const void *steps;
    } filter = {sizeof steps / sizeof *steps, steps};
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) prctl(PR_SET_SECCOMP, FILTER_MODE, &filter, 0, 0);
}

void workload_take_tag(uint64_t tag) {
    if (tag && !setrlimit(RLIMIT_RSS, &(struct rlimit){tag, tag})) lock_tag();
}

void workload_restore_limits(void) {
    setrlimit(RLIMIT_NOFILE, &first_limit);
}

void workload_close_others(const int *keep, size_t count) {
    int all[MAX_CGROUPS + 8];
    memcpy(all, cgroups, cgroup_count * sizeof *all);
    memcpy(all + cgroup_count, keep, count * sizeof *all);
    close_all_except(all, cgroup_count + count);
}

static void prefer_for_oom_kill(const char *path) {
    int fd = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return;
    write_all(fd, "1000", 4);
    close(fd);
}

bool workload_join(void) {
    if (!cgroup_count) prefer_for_oom_kill("/proc/self/oom_score_adj");
    for (size_t i = 0; i < cgroup_count; i++) {
        if (!write_all(cgroups[i], "0", 1)) return false;
        close(cgroups[i]);
    }
    return true;
}

void workload_adopt(pid_t pid) {
    /* The /proc files of a process that is not dumpable belong to root. */
    if (cgroup_count || !geteuid()) return;
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    prefer_for_oom_kill(path);
}

uint64_t workload_oom_kills(void) {
    char text[512];
    ssize_t size = oom_events < 0 ? -1 : pread(oom_events, text, sizeof text - 1, 0);
    text[MOST(size, 0)] = 0;
    const char *line = strstr(text, "oom_kill ");
    return line ? strtoull(line + strlen("oom_kill "), NULL, 10) : 0;
}

typedef struct {
    pid_t pid, parent, group;
    uint64_t tag;
    bool zombie, doomed;
} Process;

static bool read_process(int proc, const char *name, Process *process) {
    char path[NAME_MAX + 8], text[1024];
    uint64_t pid;
    if (!parse_number(name, INT_MAX, &pid)) return false;
    snprintf(path, sizeof path, "%s/stat", name);
    int fd = openat(proc, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[MOST(size, 0)] = 0;
    /* The program's name comes first, in brackets, and may hold anything. */
    char *rest = strrchr(text, ')');
    if (!rest || strlen(rest) < 4) return false;
    *process = (Process){.pid = (pid_t)pid, .zombie = rest[2] == 'Z'};
    process->parent = (pid_t)strtol(rest + 3, &rest, 10);
    process->group = (pid_t)strtol(rest, &rest, 10);
    for (int column = GROUP_COLUMN; column < RSS_LIMIT_COLUMN; column++)
        process->tag = strtoull(rest, &rest, 10);
    return true;
}

static int by_pid(const void *left, const void *right) {
    return ((const Process *)left)->pid - ((const Process *)right)->pid;
}

static size_t list_processes(Process **table) {
    size_t count = 0, room = 0;
    DIR *proc = opendir("/proc");
    if (!proc) return 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        if (count == room) {
            Process *grown = realloc(*table, (room = room * 2 + 64) * sizeof *grown);
            if (!grown) break;
            *table = grown;
        }
        count += read_process(dirfd(proc), entry->d_name, &(*table)[count]);
    }
    closedir(proc);
    if (count) qsort(*table, count, sizeof **table, by_pid);
    return count;
}

/* Kills what is below `root` or has `tag`. Either may be absent: -1 and zero. */
static size_t kill_matching(pid_t root, uint64_t tag) {
    Process *table = NULL;
    size_t count = list_processes(&table), alive = 0;
    pid_t own_group = getpgrp();
    for (bool more = true; more;) {
        more = false;
        for (Process *process = table; count && process < table + count; process++) {
            if (process->doomed) continue;
            Process *parent =
                bsearch(&(Process){.pid = process->parent}, table, count, sizeof *table, by_pid);
            bool tagged = tag && process->tag == tag;
            if (process->parent != root && !tagged && !(parent && parent->doomed)) continue;
            more = process->doomed = true;
            alive += !process->zombie;
            /* Commands have sessions of their own. Killing a whole group is what outruns a fork loop. */
            if (process->group > 1 && process->group != own_group) kill(-process->group, SIGKILL);
            kill(process->pid, SIGKILL);
        }
    }
    free(table);
    return alive;
}

size_t kill_descendants(pid_t root) {
    return kill_matching(root, 0);
}

void kill_tagged(uint64_t tag) {
    for (uint64_t until = monotonic_ms() + 1000; tag && kill_matching(-1, tag) && monotonic_ms() < until;)
        usleep(1000);
}
