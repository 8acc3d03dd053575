/* Sends a tree, parents first. What cannot be read is sent as skipped, with the reason. */
#include "job.h"
#include "place.h"

#include <search.h>

typedef struct {
    dev_t device;
    ino_t inode;
    char path[];
} Linked;

static char path[PATH_MAX];
static Bytes excluded;
static bool cross_mounts;
static dev_t root_device;
static void *linked_files;

static void send_entry(const struct stat *status, int folder, const char *name, const char *hard_link,
                       const char *skipped) {
    Payload *entry = payload();
    put_text(entry, *path ? path : ".");
    put_text(entry, hard_link);
    put_text(entry, skipped);
    put_info(entry, status, folder, name);
    job_send(FRAME_ENTRY, entry->data, entry->size);
}

static int by_inode(const void *left_file, const void *right_file) {
    const Linked *left = left_file, *right = right_file;
    if (left->device != right->device) return left->device < right->device ? -1 : 1;
    return left->inode < right->inode ? -1 : left->inode > right->inode;
}

/* Returns the path under which this file was sent before, or else notes this one. */
static const char *earlier_name(const struct stat *status) {
    if (status->st_nlink < 2) return NULL;
    Linked *file = must_allocate(sizeof *file + strlen(path) + 1);
    file->device = status->st_dev;
    file->inode = status->st_ino;
    strcpy(file->path, path);
    Linked **found = tsearch(file, &linked_files, by_inode);
    if (!found) job_fail(ENOMEM, NULL);
    if (*found == file) return NULL;
    free(file);
    return (*found)->path;
}

static void send_content(int fd, struct stat *status) {
    uint64_t left = (uint64_t)status->st_size;
    ssize_t count = read_all(fd, scratch, LEAST(left, CHUNK));
    if (count < 0) {
        send_entry(status, fd, "", "", strerror(errno));
        return;
    }
    const char *earlier = earlier_name(status);
    /* A small file is read before its size is sent, so it may shrink meanwhile. */
    if (count < CHUNK) left = (uint64_t)(status->st_size = count);
    send_entry(status, fd, "", earlier ? earlier : "", "");
    while (left && !earlier) {
        if (!count) job_fail(ESTALE, "it shrank while it was being read");
        job_send(FRAME_DATA, scratch, (size_t)count);
        left -= (uint64_t)count;
        count = left ? must((int)read(fd, scratch, LEAST(left, CHUNK))) : 0;
    }
}

static void send_file(int folder, const char *name, struct stat *status) {
    int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) {
        if (errno != ENOENT) send_entry(status, folder, name, "", strerror(errno));
        return;
    }
    must(fstat(fd, status));
    if (S_ISREG(status->st_mode)) send_content(fd, status);
    else send_entry(status, fd, "", "", "it was replaced while it was being read");
    close(fd);
}

static bool is_excluded(void) {
    Bytes rest = excluded;
    for (const char *other; (other = next_text(&rest));)
        if (!strcmp(other, path)) return true;
    return false;
}

static void send_member(int parent, const char *name, struct stat *status);

static void send_folder(int parent, const char *name, struct stat *status) {
    /* Only folders are compared: an overlay's files may report the device of their layer. */
    if (!cross_mounts && status->st_dev != root_device) {
        send_entry(status, parent, name, "", "it is a mount");
        return;
    }
    DIR *folder = open_folder(parent, name);
    if (!folder && !*path) job_fail(errno, NULL);
    if (folder || errno != ENOENT) send_entry(status, parent, name, "", folder ? "" : strerror(errno));
    if (!folder) return;
    size_t length = strlen(path);
    for (struct dirent *entry; (entry = next_entry(folder)); path[length] = 0) {
        job_path = path;
        if (!path_join(path, entry->d_name)) job_fail(ENAMETOOLONG, NULL);
        if (is_excluded()) continue;
        if (!fstatat(dirfd(folder), entry->d_name, status, AT_SYMLINK_NOFOLLOW))
            send_member(dirfd(folder), entry->d_name, status);
        else if (errno != ENOENT) send_entry(&(struct stat){0}, -1, "", "", strerror(errno));
    }
    closedir(folder);
}

static void send_member(int parent, const char *name, struct stat *status) {
    mode_t mode = status->st_mode;
    if (S_ISDIR(mode)) send_folder(parent, name, status);
    else if (S_ISREG(mode)) send_file(parent, name, status);
    else if (S_ISLNK(mode) || S_ISFIFO(mode)) send_entry(status, parent, name, "", "");
    else send_entry(status, parent, name, "", S_ISSOCK(mode) ? "it is a socket" : "it is a device");
}

void job_read_tree(const char *root, Fields *fields) {
    static Place place;
    excluded = take_texts(fields);
    cross_mounts = take_u8(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, root, PLACE_FOLLOW);
    int handle = place_open(&place, &status);
    if (!S_ISDIR(status.st_mode)) job_fail(ENOTDIR, NULL);
    root_device = status.st_dev;
    send_folder(handle, ".", &status);
}
