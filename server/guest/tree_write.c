/* Merges a tree into a folder. Links on the way are followed only as far as they stay inside it. */
#include "draft.h"
#include "job.h"
#include "place.h"

typedef struct {
    const char *path, *hard_link, *target;
    mode_t type;
    uint64_t size;
    Attributes attributes;
} Member;

/* A folder's mode and time are set last, since writing into it needs the one and changes the other. */
typedef struct Unfinished {
    struct Unfinished *earlier;
    Attributes attributes;
    char path[];
} Unfinished;

static Place root, place;
static bool keep_owners;
static Unfinished *unfinished;
/* The member at hand, as a full path and as a name in `parent`. */
static char member_path[PATH_MAX];
static const char *name;
static int parent = -1;
/* Members mostly come folder by folder, so the last parent is kept: as it was asked for, and resolved. */
static char parent_asked[PATH_MAX], parent_path[PATH_MAX];

static void full_path(char *path, const char *folder, const char *below) {
    strcpy(path, folder);
    if (!path_join(path, below)) job_fail(ENAMETOOLONG, NULL);
}

static void find_inside(const char *path, int flags) {
    close_fd(&place.folder);
    place_find(&place, path, flags);
    if (!path_within(place.path, root.path)) job_fail(EACCES, "a link on the way leads out of the tree");
}

static int make_and_open_folder(Place *at) {
    place_make_parents(at, &(Attributes){0});
    int fd = openat(at->folder, at->name, O_PATH | O_DIRECTORY | O_NOFOLLOW);
    if (fd >= 0 || errno != ENOENT) return must(fd);
    if (mkdirat(at->folder, at->name, 0777) && errno != EEXIST) job_fail(errno, NULL);
    return must(openat(at->folder, at->name, O_PATH | O_DIRECTORY | O_NOFOLLOW));
}

static void find_member(const char *path) {
    char asked[PATH_MAX];
    full_path(member_path, root.path, path);
    job_path = member_path;
    name = strrchr(member_path, '/') + 1;
    if (!*name || !strcmp(name, ".") || !strcmp(name, "..")) job_fail(EINVAL, "it is not a name in the tree");
    snprintf(asked, sizeof asked, "%.*s", (int)(name - member_path), member_path);
    if (parent < 0 || strcmp(asked, parent_asked)) {
        find_inside(asked, PLACE_FOLLOW | PLACE_WRITE | PLACE_NEW_PARENTS);
        close_fd(&parent);
        parent = make_and_open_folder(&place);
        strcpy(parent_asked, asked);
        strcpy(parent_path, place.path);
    }
    full_path(asked, parent_path, name);
    place_permit(asked, true);
}

/* Clears the way for something that is not a folder. As with tar, only an empty folder gives way. */
static void clear_name(void) {
    if (unlinkat(parent, name, 0) && errno != ENOENT)
        must(errno == EISDIR ? unlinkat(parent, name, AT_REMOVEDIR) : -1);
    /* It may have been a link on the way to the parent. */
    *parent_asked = 0;
}

static void finish_later(const char *path, const Attributes *attributes) {
    Unfinished *folder = must_allocate(sizeof *folder + strlen(path) + 1);
    folder->earlier = unfinished;
    folder->attributes = *attributes;
    strcpy(folder->path, path);
    unfinished = folder;
}

static void write_folder(const Member *member) {
    struct stat status;
    if (mkdirat(parent, name, member->attributes.mode | 0700)) {
        must(errno == EEXIST ? fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) : -1);
        /* A link to a folder stays, as /lib does in most images, and the folder keeps its attributes. */
        if (S_ISLNK(status.st_mode) && !fstatat(parent, name, &status, 0) && S_ISDIR(status.st_mode)) return;
        if (!S_ISDIR(status.st_mode)) {
            clear_name();
            must(mkdirat(parent, name, member->attributes.mode | 0700));
        }
    }
    finish_later(member_path, &member->attributes);
}

static void remove_partial_file(void) {
    unlinkat(parent, name, 0);
}

static void write_regular(const Member *member) {
    int fd = openat(parent, name, O_WRONLY | O_CREAT | O_EXCL, member->attributes.mode & 0777);
    bool replacing = fd < 0 && errno == EEXIST;
    if (fd >= 0) job_undo = remove_partial_file;
    fd = must(replacing ? draft_open(parent) : fd);
    for (uint64_t left = member->size; left;) {
        Fields data;
        if (job_receive(&data) != FRAME_DATA || data.left > left)
            job_refuse(ERROR_PROTOCOL, "a member's content does not have its stated size");
        if (!write_all(fd, data.at, data.left)) job_fail(errno, NULL);
        left -= data.left;
    }
    apply_attributes(fd, &member->attributes);
    if (replacing && !draft_publish(fd, parent, name, true)) {
        if (errno != EISDIR) job_fail(errno, NULL);
        clear_name();
        if (!draft_publish(fd, parent, name, true)) job_fail(errno, NULL);
    }
    must(close(fd));
    job_undo = NULL;
}

static void write_hard_link(const Member *member) {
    char original[PATH_MAX];
    struct stat wanted, there;
    full_path(original, root.path, member->hard_link);
    /* A second name would let a read-only grant's file be written, so the first must be writable too. */
    find_inside(original, PLACE_WRITE);
    must(fstatat(place.folder, place.name, &wanted, AT_SYMLINK_NOFOLLOW));
    if (!fstatat(parent, name, &there, AT_SYMLINK_NOFOLLOW)) {
        if (there.st_dev == wanted.st_dev && there.st_ino == wanted.st_ino) return;
        clear_name();
    }
    must(linkat(place.folder, place.name, parent, name, 0));
}

static void write_special(const Member *member) {
    clear_name();
    must(member->type == S_IFLNK ? symlinkat(member->target, parent, name) : mkfifoat(parent, name, 0600));
    const Attributes *wanted = &member->attributes;
    if (member->type == S_IFLNK) {
        /* Older gVisor changes a link only by name. A failure shows when the handle is tried below. */
        struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, wanted->time};
        if (!wanted->has_owner || !fchownat(parent, name, wanted->uid, wanted->gid, AT_SYMLINK_NOFOLLOW))
            if (wanted->has_time) utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW);
    }
    int handle = must(openat(parent, name, O_PATH | O_NOFOLLOW));
    apply_attributes(handle, wanted);
    close(handle);
}

static Member take_member(Fields *fields) {
    Member member = {.path = take_text(fields, PATH_MAX - 1)};
    member.hard_link = take_text(fields, PATH_MAX - 1);
    member.attributes = (Attributes){.has_mode = true, .has_owner = keep_owners, .has_time = take_u8(fields)};
    uint32_t mode = take_u32(fields);
    member.type = mode & S_IFMT;
    member.attributes.mode = mode & 07777;
    member.attributes.uid = take_u32(fields);
    member.attributes.gid = take_u32(fields);
    member.size = take_u64(fields);
    member.attributes.time.tv_sec = (time_t)take_u64(fields);
    member.attributes.time.tv_nsec = take_u32(fields) % 1000000000;
    member.target = take_text(fields, PATH_MAX - 1);
    job_check(fields);
    return member;
}

static void write_member(const Member *member) {
    if (!strcmp(member->path, ".") && member->type == S_IFDIR) {
        finish_later(root.path, &member->attributes);
        return;
    }
    find_member(member->path);
    if (*member->hard_link) write_hard_link(member);
    else if (member->type == S_IFDIR) write_folder(member);
    else if (member->type == S_IFREG) write_regular(member);
    else if (member->type == S_IFLNK || member->type == S_IFIFO) write_special(member);
    else job_fail(EINVAL, "it is not a file, folder, link or named pipe");
}

static void finish_folders(void) {
    for (const Unfinished *folder = unfinished; folder; folder = folder->earlier) {
        struct stat status;
        job_path = folder->path;
        job_progress();
        find_inside(folder->path, PLACE_WRITE);
        int handle = place_open(&place, &status);
        /* A folder that was there may be another user's, as /tmp is, and then stays as it is. */
        bool may_change = !geteuid() || status.st_uid == geteuid();
        if (S_ISDIR(status.st_mode) && may_change) apply_attributes(handle, &folder->attributes);
        close(handle);
    }
}

void job_write_tree(const char *path, Fields *fields) {
    keep_owners = take_u8(fields);
    job_check(fields);
    place.folder = -1;
    place_find(&root, path, PLACE_FOLLOW | PLACE_WRITE | PLACE_NEW_PARENTS);
    close(make_and_open_folder(&root));
    Fields frame;
    uint8_t type;
    while ((type = job_receive(&frame)) == FRAME_ENTRY) {
        Member member = take_member(&frame);
        write_member(&member);
    }
    if (type != FRAME_DONE) job_refuse(ERROR_PROTOCOL, "a tree carries only members and their content");
    finish_folders();
}
