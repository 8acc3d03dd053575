#include "supervisor.h"

#include "user.h"
#include "workload.h"

#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

typedef enum { STEP_JOIN, STEP_USER, STEP_CWD, STEP_EXEC } Step;

static int report_fd;
static User user;
/* The child writes these, in the memory that it borrows until it runs the program. */
static volatile Step step;
static volatile int failure;
static volatile bool program_exists;
static char home[sizeof "HOME=" + PATH_MAX];

static void report(Report message) {
    message.supervisor = getpid();
    write_all(report_fd, &message, sizeof message);
}

PRINTF(2) _Noreturn static void refuse(Cause cause, const char *format, ...) {
    Report message = {.kind = REPORT_FAILED, .value = (int)cause};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message.message, sizeof message.message, format, arguments);
    va_end(arguments);
    report(message);
    _exit(0);
}

/* Returns a NULL-terminated array, with one free place before it and two after it. */
static char **split(Bytes texts, size_t *count) {
    *count = 0;
    for (Bytes rest = texts; next_text(&rest);) ++*count;
    char **array = calloc(*count + 4, sizeof *array);
    if (!array) refuse(CAUSE_NO_RESOURCES, "the sandbox is out of memory");
    for (size_t i = 1; i <= *count; i++) array[i] = (char *)next_text(&texts);
    return array + 1;
}

static const char *variable(char **env, const char *prefix) {
    for (; *env; env++)
        if (!strncmp(*env, prefix, strlen(prefix))) return *env + strlen(prefix);
    return NULL;
}

static void choose_home(const char *cwd) {
    const char *choices[] = {user.home, "/tmp", cwd}, *choice = *user.home ? user.home : "/";
    for (size_t i = COUNT(choices); i--;)
        if (!access(choices[i], W_OK | X_OK)) choice = choices[i];
    strcpy(stpcpy(home, "HOME="), choice);
}

static void try_program(char *path, char **argv, char **env) {
    execve(path, argv, env);
    int error = errno;
    if (error == ENOENT && !access(path, F_OK)) program_exists = true;
    /* As in a shell, a text file with no #! line is a script. */
    char start[128];
    int fd = error == ENOEXEC ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t size = fd < 0 ? -1 : read(fd, start, sizeof start);
    close_fd(&fd);
    if (size >= 0 && !memchr(start, 0, (size_t)size)) {
        char *name = argv[0];
        argv[-1] = "sh";
        argv[0] = path;
        execve("/bin/sh", argv - 1, env);
        argv[0] = name;
    }
    errno = error;
}

static void run_program(char **argv, char **env) {
    static char path[PATH_MAX];
    size_t name_size = strlen(argv[0]);
    if (!name_size || strchr(argv[0], '/')) {
        try_program(argv[0], argv, env);
        return;
    }
    const char *folders = variable(env, "PATH="), *end;
    int error = ENOENT;
    for (folders = folders ? folders : DEFAULT_PATH;; folders = end + 1) {
        end = strchrnul(folders, ':');
        size_t size = (size_t)(end - folders);
        if (size + name_size + 2 <= sizeof path) {
            memcpy(path, folders, size);
            if (size) path[size++] = '/';
            strcpy(path + size, argv[0]);
            try_program(path, argv, env);
            /* A folder that cannot be searched holds no program, so it must not turn 127 into 126. */
            if (errno == EACCES) error = access(path, F_OK) ? error : EACCES;
            else if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP && errno != ENAMETOOLONG) return;
        }
        if (!*end) break;
    }
    errno = error;
}

/* Returns only if it fails, with `step` and errno set. */
static void become_command(const Launch *launch, char **argv, char **env, bool needs_home) {
    if (setsid() < 0 || !workload_join()) return;
    for (int fd = 0; fd < 3; fd++)
        if (dup2(launch->stdio[fd], fd) < 0) return;
    if (launch->terminal && ioctl(0, TIOCSCTTY, 0)) return;
    step = STEP_USER;
    if (!user_become(&user)) return;
    step = STEP_CWD;
    if (chdir(launch->cwd)) return;
    step = STEP_EXEC;
    if (needs_home) choose_home(launch->cwd);
    workload_restore_limits();
    workload_take_tag(launch->tag);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    run_program(argv, env);
}

__attribute__((noinline)) static pid_t spawn(const Launch *launch, char **argv, char **env, bool needs_home) {
    pid_t pid = vfork();
    if (pid) return pid;
    become_command(launch, argv, env, needs_home);
    failure = errno;
    _exit(127);
}

_Noreturn static void explain(const Launch *launch, const char *program, int error) {
    const char *why = strerror(error);
    if (error == EAGAIN || error == ENOMEM || error == EMFILE || error == ENFILE || step == STEP_JOIN)
        refuse(CAUSE_NO_RESOURCES, "cannot start %.300s: the sandbox is at a limit (%s)", program, why);
    if (step == STEP_USER)
        refuse(CAUSE_BAD_USER, "this sandbox cannot run as user %.300s: %s", launch->user, why);
    if (step == STEP_CWD) refuse(CAUSE_BAD_CWD, "cannot enter the folder %.400s: %s", launch->cwd, why);
    if (error == ENOENT && program_exists)
        refuse(CAUSE_NOT_FOUND, "%.300s: its interpreter or dynamic loader was not found", program);
    if (error == ENOENT && !strcmp(program, "/bin/sh"))
        refuse(CAUSE_NOT_FOUND, "/bin/sh was not found: the image has no shell, so give an argument list");
    if (error == ENOENT || error == ENOTDIR) refuse(CAUSE_NOT_FOUND, "%.300s: command not found", program);
    refuse(error == E2BIG ? CAUSE_OTHER : CAUSE_NOT_EXECUTABLE, "%.300s: cannot execute: %s", program, why);
}

static pid_t start(const Launch *launch) {
    const char *problem = user_find(launch->user, &user);
    if (problem) refuse(CAUSE_BAD_USER, "user %.300s: %s", launch->user, problem);
    size_t count;
    char **argv = split(launch->argv, &count), **env = split(launch->env, &count);
    bool needs_home = !variable(env, "HOME=");
    if (needs_home) env[count++] = home;
    if (launch->terminal && !variable(env, "TERM=")) env[count++] = "TERM=xterm-256color";
    /* Otherwise the user could not open /dev/stdout or its terminal by name. */
    for (int fd = 0; user.uid && fd < 3; fd++) {
        struct stat status;
        bool own = launch->terminal || (!fstat(launch->stdio[fd], &status) && S_ISFIFO(status.st_mode));
        if (own && fchown(launch->stdio[fd], user.uid, (gid_t)-1)) break;
    }
    step = STEP_JOIN;
    program_exists = false;
    pid_t pid = spawn(launch, argv, env, needs_home);
    int error = pid < 0 ? errno : failure;
    /* The child's change of user reset this for the memory that we shared. */
    prctl(PR_SET_DUMPABLE, 0);
    if (error && pid > 0) waitpid(pid, NULL, 0);
    if (error) explain(launch, argv[0], error);
    workload_adopt(pid);
    free(argv - 1);
    free(env - 1);
    return pid;
}

/* Reaps the descendants that have ended, and returns whether that was all of them. */
static bool is_alone(void) {
    pid_t pid;
    while ((pid = waitpid(-1, NULL, WNOHANG | __WALL)) > 0) {}
    return pid < 0;
}

static void run(Launch *launch) {
    pid_t command = start(launch), ended;
    report((Report){.kind = REPORT_STARTED, .value = command});
    /* A terminal that nobody holds would hang up on a command that has only redirected its streams. */
    for (int fd = launch->terminal; fd < 3; fd++) close_fd(&launch->stdio[fd]);
    int status = 0;
    while ((ended = waitpid(-1, &status, __WALL)) != command)
        if (ended < 0 && errno != EINTR) _exit(0);
    close_fd(&launch->stdio[0]);
    bool alone = is_alone();
    report((Report){.kind = REPORT_ENDED, .value = status, .alone = alone});
    if (alone) return;
    while (waitpid(-1, NULL, __WALL) > 0 || errno == EINTR) {}
    report((Report){.kind = REPORT_NOTHING, .alone = true});
}

void supervise(Launch launch, int control, int reports) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    report_fd = reports;
    workload_close_others((int[]){reports, control, launch.stdio[0], launch.stdio[1], launch.stdio[2]}, 5);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    do run(&launch);
    while (launch_receive(control, &launch));
    _exit(0);
}
