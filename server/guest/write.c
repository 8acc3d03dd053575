/* Writing one file. The content goes to a draft first, so a write that fails has changed nothing. */
#include "draft.h"
#include "job.h"
#include "place.h"

#include <sys/mman.h>

static Place place;
/* The file that is there, open for writing. */
static int target = -1;
static struct stat before;

static void open_target(bool append) {
    int handle = place_open(&place, &before);
    target = reopen_regular(handle, &before, O_WRONLY | (append ? O_APPEND : 0));
    close(handle);
}

/* For a file that can be written where no other can be made. */
static int draft_elsewhere(void) {
    int folder = open("/tmp", O_PATH | O_DIRECTORY);
    int draft = folder < 0 ? -1 : draft_open(folder);
    return draft >= 0 ? draft : must(memfd_create("draft", 0));
}

static void receive_into(int draft) {
    Fields fields;
    uint8_t type;
    while ((type = job_receive(&fields)) == FRAME_DATA)
        if (!write_all(draft, fields.at, fields.left)) job_fail(errno, NULL);
    if (type != FRAME_DONE) job_refuse(ERROR_PROTOCOL, "a write carries only data");
}

static void cut_back(void) {
    if (ftruncate(target, before.st_size)) return;
}

static void write_in_place(int draft, bool append, const Attributes *attributes) {
    struct stat content;
    must(fstat(draft, &content));
    must((int)lseek(draft, 0, SEEK_SET));
    draft_discard();
    must(fstat(target, &before));
    /* Whatever can be refused is tried before the old content is touched. */
    apply_attributes(target, attributes);
    if (append) job_undo = cut_back;
    else if (content.st_size && fallocate(target, FALLOC_FL_KEEP_SIZE, 0, content.st_size) &&
             (errno == ENOSPC || errno == EDQUOT))
        job_fail(errno, NULL);
    copy_content(draft, target);
    if (!append && before.st_size > content.st_size) must(ftruncate(target, content.st_size));
    confirm_written(target);
    apply_attributes(target, attributes);
}

/* Returns false if only a write in place can keep the file what it is. */
static bool replace_target(int draft, Attributes attributes) {
    struct stat own;
    must(fstat(draft, &own));
    if (before.st_nlink > 1) return false;
    bool same_owner = own.st_uid == before.st_uid && own.st_gid == before.st_gid;
    if (!attributes.has_owner && !same_owner && fchown(draft, before.st_uid, before.st_gid)) return false;
    /* The kernel too takes the set-id bits from a file that anyone but root writes. */
    if (!attributes.has_mode) attributes.mode = before.st_mode & (geteuid() ? 01777 : 07777);
    attributes.has_mode = true;
    apply_attributes(draft, &attributes);
    if (draft_publish(draft, place.folder, place.name, true)) return true;
    /* A bind mount, or another user's file in a sticky folder. */
    if (errno == EBUSY || errno == EXDEV || errno == EPERM || errno == EACCES) return false;
    job_fail(errno, NULL);
}

_Noreturn static void reply_with(int fd) {
    struct stat status;
    must(fstat(fd, &status));
    Payload *info = payload();
    put_info(info, &status, fd, "");
    job_done(info);
}

void job_write(const char *path, Fields *fields) {
    Attributes attributes = take_attributes(fields);
    bool append = take_u8(fields), exclusive = take_u8(fields);
    job_check(fields);
    place_find(&place, path, PLACE_WRITE | PLACE_NEW_PARENTS | (exclusive ? 0 : PLACE_FOLLOW));
    if (path[strlen(path) - 1] == '/') job_fail(EISDIR, NULL);
    bool exists =
        !place_lacks_parents(&place) && !fstatat(place.folder, place.name, &before, AT_SYMLINK_NOFOLLOW);
    if (exists && exclusive) job_fail(EEXIST, NULL);
    if (exists) open_target(append);

    int draft = draft_open(place.folder);
    bool beside = draft >= 0;
    if (!beside) draft = exists ? draft_elsewhere() : must(-1);
    /* A draft with a name must not show others what the file will hide from them. */
    if (exists || attributes.has_mode) fchmod(draft, 0600);
    receive_into(draft);

    if (!exists) {
        apply_attributes(draft, &attributes);
        place_make_parents(&place, &attributes);
        if (draft_publish(draft, place.folder, place.name, !exclusive && !append)) reply_with(draft);
        if (errno != EEXIST || exclusive) job_fail(errno, NULL);
        /* Another append has made the file meanwhile. */
        open_target(append);
    } else if (!append && beside && replace_target(draft, attributes)) {
        reply_with(draft);
    }
    write_in_place(draft, append, &attributes);
    reply_with(target);
}
