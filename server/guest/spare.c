#include "spare.h"

#include "loop.h"

#define LINGER_MS 10000

static Supervisor spare;
static Timer linger;

static void dismiss(Timer *timer) {
    timer_cancel(timer);
    if (spare.pid) close(spare.control);
    spare.pid = 0;
}

bool supervisor_assign(Supervisor *supervisor, const Launch *launch, int reports) {
    if (spare.pid && launch_send(spare.control, launch)) {
        *supervisor = spare;
        spare.pid = 0;
        return true;
    }
    dismiss(&linger);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return false;
    pid_t pid = fork();
    if (pid == 0) supervise(*launch, ends[1], reports);
    close_fd(&ends[1]);
    if (pid < 0) close_fd(&ends[0]);
    else *supervisor = (Supervisor){pid, ends[0]};
    return pid > 0;
}

void supervisor_release(Supervisor *supervisor, bool alive) {
    if (alive && !spare.pid) {
        spare = *supervisor;
        timer_set(&linger, LINGER_MS, dismiss);
    } else {
        close(supervisor->control);
    }
    supervisor->pid = 0;
}

void spare_child_changed(pid_t pid) {
    if (pid == spare.pid) dismiss(&linger);
}
