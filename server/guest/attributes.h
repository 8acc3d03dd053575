/* A file's mode, owner and time: reading them from a request, setting them and reporting them. */
#pragma once
#include "wire.h"

typedef struct {
    bool has_mode, has_owner, has_time;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    struct timespec time;
} Attributes;

/* A path to exactly the file that a descriptor holds. It lasts until the next call. */
const char *descriptor_path(int fd);

/* These fail the job if they cannot do it. A descriptor may have been opened with O_PATH. */
Attributes take_attributes(Fields *fields);
Attributes attributes_of(const struct stat *status);
void apply_owner(int fd, const Attributes *attributes);
void apply_attributes(int fd, const Attributes *attributes);

/* `folder` and `name` are for reading a link's target. */
void put_info(Payload *to, const struct stat *status, int folder, const char *name);
