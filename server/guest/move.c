/* Moving and removing. */
#include "draft.h"
#include "job.h"
#include "place.h"

/* No path that a program can name is deeper. */
#define MAX_DEPTH (PATH_MAX / 2)

static Place source, target;
static char copy_name[64];

static void remove_tree(int parent, const char *name, int depth) {
    if (!unlinkat(parent, name, 0) || (depth && errno == ENOENT)) return;
    int error = errno;
    if (!unlinkat(parent, name, AT_REMOVEDIR)) return;
    if (errno != ENOTEMPTY && errno != EEXIST) job_fail(errno == ENOTDIR ? error : errno, NULL);
    if (depth > MAX_DEPTH) job_fail(ENAMETOOLONG, "it is nested too deeply");
    DIR *folder = open_folder(parent, name);
    if (!folder) job_fail(errno, NULL);
    /* Some file systems skip names when others are removed during a listing. */
    for (int round = 0; round < 8; round++) {
        rewinddir(folder);
        for (struct dirent *entry; (entry = next_entry(folder));)
            remove_tree(dirfd(folder), entry->d_name, depth + 1);
        error = unlinkat(parent, name, AT_REMOVEDIR) ? errno : 0;
        if (error != ENOTEMPTY) break;
    }
    closedir(folder);
    if (error) job_fail(error, NULL);
}

static void find_whole(Place *place, const char *path) {
    job_path = path;
    place_find(place, path, PLACE_WRITE);
    place_permit_tree(place->path);
    if (!strcmp(place->path, "/")) job_fail(EBUSY, "it is the root folder");
}

void job_remove(const char *path, Fields *fields) {
    bool recursive = take_u8(fields);
    job_check(fields);
    find_whole(&source, path);
    if (recursive) remove_tree(source.folder, source.name, 0);
    else if (unlinkat(source.folder, source.name, 0))
        must(errno == EISDIR ? unlinkat(source.folder, source.name, AT_REMOVEDIR) : -1);
}

static void copy_tree(int from_parent, const char *from_name, int to_parent, const char *to_name, int depth);

/* Both return a descriptor of the copy. */
static int copy_folder(int from, int to_parent, const char *to_name, int depth) {
    if (depth > MAX_DEPTH) job_fail(ENAMETOOLONG, "it is nested too deeply");
    DIR *folder = open_folder(from, ".");
    if (!folder) job_fail(errno, NULL);
    must(mkdirat(to_parent, to_name, 0700));
    int to = must(openat(to_parent, to_name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
    for (struct dirent *entry; (entry = next_entry(folder));)
        copy_tree(dirfd(folder), entry->d_name, to, entry->d_name, depth + 1);
    closedir(folder);
    return to;
}

static int copy_leaf(int from, const struct stat *status, int to_parent, const char *to_name) {
    if (S_ISREG(status->st_mode)) {
        int content = reopen_regular(from, status, O_RDONLY);
        int to = must(openat(to_parent, to_name, O_WRONLY | O_CREAT | O_EXCL, 0600));
        copy_content(content, to);
        confirm_written(to);
        close(content);
        return to;
    }
    if (S_ISLNK(status->st_mode)) {
        scratch[must((int)readlinkat(from, "", (char *)scratch, PATH_MAX))] = 0;
        must(symlinkat((char *)scratch, to_parent, to_name));
    } else {
        must(mknodat(to_parent, to_name, status->st_mode, status->st_rdev));
    }
    return must(openat(to_parent, to_name, O_PATH | O_NOFOLLOW));
}

static void copy_tree(int from_parent, const char *from_name, int to_parent, const char *to_name, int depth) {
    struct stat status;
    int from = must(openat(from_parent, from_name, O_PATH | O_NOFOLLOW));
    must(fstat(from, &status));
    int to = S_ISDIR(status.st_mode) ? copy_folder(from, to_parent, to_name, depth)
                                     : copy_leaf(from, &status, to_parent, to_name);
    /* As with mv, a copy that cannot keep its owner becomes the user's, without set-id bits. */
    Attributes attributes = attributes_of(&status);
    attributes.has_owner = false;
    if (fchownat(to, "", status.st_uid, status.st_gid, AT_EMPTY_PATH)) attributes.mode &= 01777;
    apply_attributes(to, &attributes);
    close(from);
    close(to);
}

static void remove_copy(void) {
    struct stat status;
    if (!fstatat(target.folder, copy_name, &status, AT_SYMLINK_NOFOLLOW))
        remove_tree(target.folder, copy_name, 1);
}

void job_move(const char *path, Fields *fields) {
    const char *target_path = take_text(fields, PATH_MAX - 1);
    bool overwrite = take_u8(fields);
    job_check(fields);
    struct stat status;
    find_whole(&source, path);
    place_open(&source, &status);
    find_whole(&target, target_path);
    if (strcmp(target.path, source.path) && path_within(target.path, source.path))
        job_fail(EINVAL, "a folder cannot move into itself");
    if (!rename_at(source.folder, source.name, target.folder, target.name, overwrite)) return;
    if (errno != EXDEV) job_fail(errno, NULL);

    if (!overwrite && !fstatat(target.folder, target.name, &status, AT_SYMLINK_NOFOLLOW))
        job_fail(EEXIST, NULL);
    job_path = path;
    must(faccessat(source.folder, ".", W_OK, 0));
    strcpy(copy_name, temporary_name());
    job_undo = remove_copy;
    copy_tree(source.folder, source.name, target.folder, copy_name, 0);
    job_path = target_path;
    must(rename_at(target.folder, copy_name, target.folder, target.name, overwrite));
    job_path = path;
    remove_tree(source.folder, source.name, 0);
}
