#include "attributes.h"

#include "job.h"
#include "user.h"

const char *descriptor_path(int fd) {
    static char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

Attributes take_attributes(Fields *fields) {
    static User user;
    Attributes attributes = {.has_mode = take_u8(fields)};
    attributes.mode = take_u32(fields) & 07777;
    attributes.has_time = take_u8(fields);
    attributes.time.tv_sec = (time_t)take_u64(fields);
    attributes.time.tv_nsec = take_u32(fields) % 1000000000;
    const char *owner = take_text(fields, MAX_USER), *problem = *owner ? user_find(owner, &user) : NULL;
    if (problem) {
        char message[MAX_USER + 128];
        snprintf(message, sizeof message, "owner %s: %s", owner, problem);
        job_refuse(ERROR_PRECONDITION, message);
    }
    attributes.has_owner = *owner;
    attributes.uid = user.uid;
    attributes.gid = user.gid;
    return attributes;
}

Attributes attributes_of(const struct stat *status) {
    return (Attributes){true,           true,           true,           status->st_mode & 07777,
                        status->st_uid, status->st_gid, status->st_mtim};
}

static void change_owner(int fd, const struct stat *status, const Attributes *attributes) {
    if (status->st_uid == attributes->uid && status->st_gid == attributes->gid) return;
    if (!fchownat(fd, "", attributes->uid, attributes->gid, AT_EMPTY_PATH)) return;
    /* Older gVisor takes no O_PATH descriptor there. */
    bool by_name = errno == EBADF && !S_ISLNK(status->st_mode);
    if (by_name && !chown(descriptor_path(fd), attributes->uid, attributes->gid)) return;
    job_fail(errno, errno == EINVAL ? "its owner is not among the ids that this sandbox has" : NULL);
}

void apply_owner(int fd, const Attributes *attributes) {
    struct stat status;
    if (!attributes->has_owner) return;
    must(fstat(fd, &status));
    change_owner(fd, &status, attributes);
}

void apply_attributes(int fd, const Attributes *attributes) {
    struct stat status;
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, attributes->time};
    must(fstat(fd, &status));
    /* The owner goes first, because changing it clears the set-id bits. */
    if (attributes->has_owner) change_owner(fd, &status, attributes);
    bool same_mode = (status.st_mode & 07777) == attributes->mode && !(attributes->mode & 06000);
    if (attributes->has_mode && !same_mode && !S_ISLNK(status.st_mode) && fchmod(fd, attributes->mode))
        must(errno == EBADF ? chmod(descriptor_path(fd), attributes->mode) : -1);
    if (attributes->has_time && futimens(fd, times)) {
        int result = errno == EBADF ? utimensat(AT_FDCWD, descriptor_path(fd), times, 0) : -1;
        /* Not every kernel can set a link's own time this way. */
        if (!S_ISLNK(status.st_mode)) must(result);
    }
}

void put_info(Payload *to, const struct stat *status, int folder, const char *name) {
    char target[PATH_MAX];
    ssize_t size = S_ISLNK(status->st_mode) ? readlinkat(folder, name, target, sizeof target - 1) : 0;
    target[MOST(size, 0)] = 0;
    put_u32(to, status->st_mode);
    put_u32(to, status->st_uid);
    put_u32(to, status->st_gid);
    put_u64(to, (uint64_t)status->st_size);
    put_u64(to, (uint64_t)status->st_mtim.tv_sec);
    put_u32(to, (uint32_t)status->st_mtim.tv_nsec);
    put_text(to, target);
}
