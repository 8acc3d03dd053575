#include "draft.h"

#include "attributes.h"
#include "job.h"

#include <sys/syscall.h>

#define NO_REPLACE 1

/* The name is empty while the draft has none, and then not even a kill leaves anything behind. */
static int draft_folder = -1;
static char draft_name[64];

const char *temporary_name(void) {
    static char name[sizeof draft_name];
    snprintf(name, sizeof name, ".sandyard-%x-%llx", getpid(), (unsigned long long)wall_ns());
    return name;
}

void draft_discard(void) {
    if (*draft_name) unlinkat(draft_folder, draft_name, 0);
    *draft_name = 0;
}

static const char *name_draft(int folder) {
    /* The caller may move on to a folder below before it publishes. */
    close_fd(&draft_folder);
    draft_folder = must(dup(folder));
    job_undo = draft_discard;
    return strcpy(draft_name, temporary_name());
}

int draft_open(int folder) {
    int fd = openat(folder, ".", O_TMPFILE | O_RDWR, 0666);
    if (fd >= 0 || errno == EACCES || errno == EROFS) return fd;
    return openat(folder, name_draft(folder), O_CREAT | O_EXCL | O_RDWR, 0666);
}

int rename_at(int from_folder, const char *from, int to_folder, const char *to, bool replace) {
    if (!replace) {
        if (!syscall(SYS_renameat2, from_folder, from, to_folder, to, NO_REPLACE)) return 0;
        if (errno != EINVAL && errno != ENOSYS) return -1;
        /* This file system cannot check and rename in one step. */
        struct stat status;
        if (!fstatat(to_folder, to, &status, AT_SYMLINK_NOFOLLOW)) {
            errno = EEXIST;
            return -1;
        }
    }
    return renameat(from_folder, from, to_folder, to);
}

bool draft_publish(int fd, int folder, const char *name, bool replace) {
    confirm_written(fd);
    if (!*draft_name) {
        if (!linkat(AT_FDCWD, descriptor_path(fd), folder, name, AT_SYMLINK_FOLLOW)) return true;
        if (errno != EEXIST || !replace) return false;
        if (linkat(AT_FDCWD, descriptor_path(fd), folder, name_draft(folder), AT_SYMLINK_FOLLOW))
            return false;
    }
    if (rename_at(draft_folder, draft_name, folder, name, replace)) return false;
    *draft_name = 0;
    return true;
}

void copy_content(int from, int to) {
    for (int count; (count = must((int)read(from, scratch, CHUNK)));) {
        if (!write_all(to, scratch, (size_t)count)) job_fail(errno, NULL);
        job_progress();
    }
}

void confirm_written(int fd) {
    must(close(must(dup(fd))));
}
