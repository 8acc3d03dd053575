/* The simple file jobs. */
#include "job.h"
#include "place.h"

static Place place;

void job_stat(const char *path, Fields *fields) {
    bool follow = take_u8(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, path, follow ? PLACE_FOLLOW : 0);
    int handle = place_open(&place, &status);
    Payload *info = payload();
    put_info(info, &status, handle, "");
    job_done(info);
}

void job_read(const char *path, Fields *fields) {
    uint64_t offset = take_u64(fields), left = take_u64(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, path, PLACE_FOLLOW);
    int handle = place_open(&place, &status), fd = reopen_regular(handle, &status, O_RDONLY);
    Payload *info = payload();
    put_info(info, &status, handle, "");
    job_send(FRAME_INFO, info->data, info->size);
    if (offset && (offset > INT64_MAX || lseek(fd, (off_t)offset, SEEK_SET) < 0)) return;
    /* A file that keeps growing must still end. Those of /proc claim to be empty, and are read to theirs. */
    uint64_t size = (uint64_t)status.st_size;
    if (size) left = LEAST(left, size - LEAST(offset, size));
    while (left) {
        size_t count = (size_t)must((int)read(fd, scratch, LEAST(left, CHUNK)));
        if (!count) return;
        job_send(FRAME_DATA, scratch, count);
        left -= count;
    }
}

void job_list(const char *path, Fields *fields UNUSED) {
    place_find(&place, path, PLACE_FOLLOW);
    DIR *folder = open_folder(place.folder, place.name);
    if (!folder) job_fail(errno, NULL);
    for (struct dirent *entry; (entry = next_entry(folder));) {
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW)) {
            if (errno == ENOENT) continue;
            /* As `ls` does, name what cannot be examined. */
            status = (struct stat){.st_mode = DTTOIF(entry->d_type)};
        }
        Payload *member = payload();
        put_text(member, entry->d_name);
        put_text(member, "");
        put_text(member, "");
        put_info(member, &status, dirfd(folder), entry->d_name);
        job_send(FRAME_ENTRY, member->data, member->size);
    }
    closedir(folder);
}

static void remove_new_folder(void) {
    unlinkat(place.folder, place.name, AT_REMOVEDIR);
}

void job_make_dir(const char *path, Fields *fields) {
    Attributes attributes = take_attributes(fields);
    bool parents = take_u8(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, path, PLACE_WRITE | (parents ? PLACE_FOLLOW | PLACE_NEW_PARENTS : 0));
    place_make_parents(&place, &attributes);
    if (mkdirat(place.folder, place.name, attributes.has_mode ? attributes.mode : 0777)) {
        int error = errno;
        bool there = !fstatat(place.folder, place.name, &status, AT_SYMLINK_NOFOLLOW);
        if (parents && there && S_ISDIR(status.st_mode)) return;
        job_fail(error, NULL);
    }
    job_undo = remove_new_folder;
    apply_attributes(must(openat(place.folder, place.name, O_PATH | O_DIRECTORY | O_NOFOLLOW)), &attributes);
}

void job_set_attributes(const char *path, Fields *fields) {
    Attributes attributes = take_attributes(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, path, PLACE_FOLLOW | PLACE_WRITE);
    apply_attributes(place_open(&place, &status), &attributes);
}
