#include "serve.h"

#include "address.h"
#include "command.h"
#include "job.h"
#include "keep.h"
#include "ports.h"
#include "user.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static Watch signals;
static Timer deadline;

_Noreturn static void end(int code) {
    /* The end of process 1 takes its namespace along. Anywhere else the guest has to do that itself. */
    for (int round = 0; getpid() != 1 && round < 500 && kill_descendants(getpid()); round++) usleep(2000);
    _exit(code);
}

static void reach_deadline(Timer *timer UNUSED) {
    end(EXIT_DEADLINE);
}

static void serve_deadline(Peer *peer, Fields *fields) {
    uint64_t ms = take_u64(fields);
    fields->bad |= ms >> 48 != 0;
    if (peer_reject(peer, fields)) return;
    timer_set(&deadline, ms, reach_deadline);
    peer_finish(peer, FRAME_DONE, NULL);
}

static void serve_ping(Peer *peer, Fields *fields UNUSED) {
    peer_finish(peer, FRAME_DONE, NULL);
}

static Handler *handler_of(uint8_t type) {
    switch (type) {
    case ASK_PING: return serve_ping;
    case ASK_DEADLINE: return serve_deadline;
    case ASK_REMEMBER: return serve_remember;
    case ASK_RECALL: return serve_recall;
    case ASK_EXEC: return serve_exec;
    case ASK_ATTACH: return serve_attach;
    case ASK_STDIN: return serve_stdin;
    case ASK_SIGNAL: return serve_signal;
    case ASK_RESIZE: return serve_resize;
    case ASK_PROCESSES: return serve_processes;
    case ASK_DIAL: return serve_dial;
    case ASK_LISTEN: return serve_listen;
    case ASK_ACCEPT: return serve_accept;
    case ASK_UNLISTEN: return serve_unlisten;
    default: return NULL;
    }
}

static Job *job_of(uint8_t type) {
    switch (type) {
    case ASK_READ: return job_read;
    case ASK_WRITE: return job_write;
    case ASK_STAT: return job_stat;
    case ASK_LIST: return job_list;
    case ASK_MAKE_DIR: return job_make_dir;
    case ASK_MOVE: return job_move;
    case ASK_REMOVE: return job_remove;
    case ASK_SET_ATTRIBUTES: return job_set_attributes;
    case ASK_READ_TREE: return job_read_tree;
    case ASK_WRITE_TREE: return job_write_tree;
    case ASK_WATCH: return job_watch;
    default: return NULL;
    }
}

static void dispatch(Peer *peer, Fields *fields) {
    Handler *handler = handler_of(header_type(peer->request.header));
    Job *job = job_of(header_type(peer->request.header));
    if (handler) handler(peer, fields);
    else if (job) job_start(peer, fields, job);
    else peer_fail(peer, ERROR_UNSUPPORTED, "this sandbox's guest is too old for that; stop and start it");
}

static void signalled(Watch *watch UNUSED, uint32_t events UNUSED) {
    struct signalfd_siginfo info;
    if (read(signals.fd, &info, sizeof info) == sizeof info && info.ssi_signo == SIGTERM) {
        /* A sender outside the namespace has no pid in it. */
        if (getpid() != 1 || (info.ssi_code == SI_USER && !info.ssi_pid)) end(0);
    }
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;)
        commands_child_changed(pid, status);
}

static void take_signals(void) {
    sigset_t set;
    /* Commands would inherit whatever our parent ignored. The C library's own call refuses 32 and 33,
     * which posix_spawn leaves ignored. To the kernel, all zeros mean the default action. */
    const unsigned long by_default[4] = {0};
    for (int number = 1; number < NSIG; number++) syscall(SYS_rt_sigaction, number, by_default, NULL, 8);
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGPIPE);
    sigaddset(&set, SIGXFSZ);
    sigprocmask(SIG_SETMASK, &set, NULL);
    signals = (Watch){.fd = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC), .ready = signalled};
    if (signals.fd < 0) die("signalfd: %s", strerror(errno));
    watch_set(&signals, EPOLLIN);
}

/* Makes a folder and its parents. Returns whether the folder is new. */
static bool make_folder(const char *path, mode_t mode) {
    struct stat status;
    if (!stat(path, &status) && S_ISDIR(status.st_mode)) return false;
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%s", path);
    for (size_t at = 1; parent[0] && parent[at]; at++) {
        if (parent[at] != '/' || !parent[at + strspn(parent + at, "/")]) continue;
        parent[at] = 0;
        mkdir(parent, 0755);
        parent[at] = '/';
    }
    if (mkdir(path, mode) || chmod(path, mode)) die("cannot make the folder %s: %s", path, strerror(errno));
    return true;
}

static void make_folders(const Options *options) {
    static User owner;
    const char *problem = options->owner ? user_find(options->owner, &owner) : NULL;
    if (problem) die("user %s: %s", options->owner, problem);
    if (options->make_tmp) make_folder("/tmp", 01777);
    for (size_t i = 0; i < options->folder_count; i++) {
        const char *path = options->folders[i].path;
        struct stat status;
        bool give = make_folder(path, 0755) || options->folders[i].always_own;
        if (!give || !options->owner || stat(path, &status)) continue;
        if ((status.st_uid != owner.uid || status.st_gid != owner.gid) && chown(path, owner.uid, owner.gid))
            die("cannot give %s to user %s: %s", path, options->owner, strerror(errno));
    }
}

static int open_spool(const Options *options) {
    if (!options->spool) return options->spool_fd;
    make_folder(options->spool, 0700);
    int fd = open(options->spool, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) die("cannot open %s: %s", options->spool, strerror(errno));
    return fd;
}

void serve(const Options *options) {
    if (prctl(PR_SET_DUMPABLE, 0)) die("cannot hide from debuggers: %s", strerror(errno));
    /* Started from a descriptor, it would be named after a number. */
    prctl(PR_SET_NAME, "sandyard-guest");
    umask(022);
    loop_init();
    take_signals();
    make_folders(options);
    workload_init(options->cgroup_fds, options->cgroup_count, options->oom_fd);
    spools_init(open_spool(options), options->stream_bytes, options->total_bytes);
    output_set_patience(options->patience_ms);
    commands_init();
    int listener = options->listen ? address_listen(options->listen) : options->listen_fd;
    if (listener < 0) die("cannot listen on %s: %s", options->listen, strerror(errno));
    peers_serve(listener, options->token_hash, dispatch);
    if (options->deadline_ms) timer_set(&deadline, options->deadline_ms, reach_deadline);
    if (chdir("/")) die("cannot enter /: %s", strerror(errno));
    if (options->ready_fd >= 0) {
        write_all(options->ready_fd, "\n", 1);
        close(options->ready_fd);
    }
    loop_run();
}
