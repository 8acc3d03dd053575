/* A command's pipes or terminal. */
#include "command.h"

#include <sys/ioctl.h>
#include <sys/sysmacros.h>

static bool set_size(int terminal, uint16_t rows, uint16_t columns) {
    struct winsize size = {.ws_row = rows ? rows : 24, .ws_col = columns ? columns : 80};
    return !ioctl(terminal, TIOCSWINSZ, &size);
}

static bool open_terminal(Command *command, uint16_t rows, uint16_t columns, int child[3]) {
    int flags = O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC, locked = 0;
    unsigned number;
    int master = command->streams[0].pipe.fd = open("/dev/ptmx", flags);
    if (master < 0 || ioctl(master, TIOCSPTLCK, &locked) || ioctl(master, TIOCGPTN, &number)) return false;
    char path[32];
    snprintf(path, sizeof path, "/dev/pts/%u", number);
    if ((child[0] = open(path, flags)) < 0) return false;
    set_blocking(child[0], true);
    child[1] = fcntl(child[0], F_DUPFD_CLOEXEC, 3);
    child[2] = fcntl(child[0], F_DUPFD_CLOEXEC, 3);
    command->input.pipe.fd = fcntl(master, F_DUPFD_CLOEXEC, 3);
    return child[1] >= 0 && child[2] >= 0 && command->input.pipe.fd >= 0 && set_size(master, rows, columns);
}

static bool open_pipe(Watch *ours, int *theirs, bool we_write) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return false;
    ours->fd = ends[we_write];
    *theirs = ends[!we_write];
    set_blocking(ours->fd, false);
    return true;
}

/* Some programs, ripgrep for one, take any pipe on stdin for the thing to work on. */
static int open_null(void) {
    struct stat status;
    int fd = open("/dev/null", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd >= 0 && (fstat(fd, &status) || status.st_rdev != makedev(1, 3))) close_fd(&fd);
    return fd;
}

bool pipes_open(Command *command, uint16_t rows, uint16_t columns, bool no_input, int child[3]) {
    child[0] = child[1] = child[2] = -1;
    if (command->terminal) return open_terminal(command, rows, columns, child);
    if (no_input) child[0] = open_null();
    return (child[0] >= 0 || open_pipe(&command->input.pipe, &child[0], true)) &&
           open_pipe(&command->streams[0].pipe, &child[1], false) &&
           open_pipe(&command->streams[1].pipe, &child[2], false);
}

void serve_resize(Peer *peer, Fields *fields) {
    const char *id = take_text(fields, MAX_ID);
    uint16_t rows = (uint16_t)take_u32(fields), columns = (uint16_t)take_u32(fields);
    Command *command = command_named(peer, fields, id);
    if (!command) return;
    if (!command->terminal) {
        peer_fail(peer, ERROR_PRECONDITION, "command %s has no terminal", id);
        return;
    }
    if (command->streams[0].pipe.fd >= 0) set_size(command->streams[0].pipe.fd, rows, columns);
    peer_finish(peer, FRAME_DONE, NULL);
}
