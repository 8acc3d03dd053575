/* Reports changes below a folder, or to one file, through inotify. */
#include "job.h"
#include "place.h"

#include <sys/inotify.h>

#define EVENTS (IN_CREATE | IN_MOVED_TO | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVED_FROM | IN_EXCL_UNLINK)

/* The same numbers as FileChange.Kind. */
typedef enum { CHANGE_READY = 1, CHANGE_CREATED, CHANGE_MODIFIED, CHANGE_REMOVED, CHANGE_OVERFLOW } Change;

typedef struct {
    Link link;
    int number;
    char path[];
} Watched;

static LIST(watched);
static int notifier, root, root_number;
static bool recursive;
/* Set when one file is watched, which is done through its folder so that it can be replaced. */
static const char *only_name;
static char path[PATH_MAX];

static void send_change(Change kind, bool is_folder, const char *changed) {
    Payload *change = payload();
    put_u8(change, kind);
    put_u8(change, is_folder);
    put_text(change, changed);
    job_send(FRAME_CHANGE, change->data, change->size);
}

static Watched *find(int number) {
    for (Link *link = watched.previous; link != &watched; link = link->previous)
        if (OWNER(link, Watched, link)->number == number) return OWNER(link, Watched, link);
    return NULL;
}

static void forget(Watched *folder) {
    list_remove(&folder->link);
    free(folder);
}

static int add_watch(int fd) {
    static int highest;
    int number = inotify_add_watch(notifier, descriptor_path(fd), EVENTS | IN_MOVE_SELF);
    if (number < 0) job_fail(errno, errno == ENOSPC ? "it has more folders than may be watched" : NULL);
    Watched *folder = number > highest ? NULL : find(number);
    if (folder) forget(folder);
    highest = MOST(highest, number);
    folder = must_allocate(sizeof *folder + strlen(path) + 1);
    folder->number = number;
    strcpy(folder->path, path);
    list_append(&watched, &folder->link);
    return number;
}

/* Watches the folder at `path` and all below. What a new one already holds came before its watch. */
static void add_tree(int parent, const char *name, bool is_new) {
    DIR *folder = open_folder(parent, name);
    if (!folder) return;
    add_watch(dirfd(folder));
    size_t length = strlen(path);
    for (struct dirent *entry; (entry = next_entry(folder)); path[length] = 0) {
        if (!path_join(path, entry->d_name)) continue;
        if (is_new) send_change(CHANGE_CREATED, entry->d_type == DT_DIR, path);
        if (entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN)
            add_tree(dirfd(folder), entry->d_name, is_new);
    }
    closedir(folder);
}

/* Goes down from the root and follows no link, because any folder on the way may have become one. */
static void add_new_tree(void) {
    char way[PATH_MAX], *rest = strcpy(way, path);
    int parent = must(dup(root));
    const char *name = strsep(&rest, "/");
    for (; rest && parent >= 0; name = strsep(&rest, "/")) {
        int next = openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW);
        close(parent);
        parent = next;
    }
    if (parent >= 0) add_tree(parent, name, true);
    close_fd(&parent);
}

static void drop_tree(void) {
    EACH(link, &watched) {
        Watched *folder = OWNER(link, Watched, link);
        if (!path_within(folder->path, path)) continue;
        inotify_rm_watch(notifier, folder->number);
        forget(folder);
    }
}

static void take_event(const struct inotify_event *event) {
    Watched *folder = find(event->wd);
    bool is_folder = event->mask & IN_ISDIR;
    if (event->mask & IN_Q_OVERFLOW) {
        send_change(CHANGE_OVERFLOW, false, "");
        *path = 0;
        if (recursive) add_tree(root, ".", false);
    }
    if (!folder) return;
    if (event->wd == root_number && event->mask & (IN_IGNORED | IN_MOVE_SELF)) {
        send_change(CHANGE_REMOVED, !only_name, only_name ? only_name : ".");
        job_done(NULL);
    }
    strcpy(path, folder->path);
    if (event->mask & IN_IGNORED) forget(folder);
    if (!event->len || (only_name && strcmp(event->name, only_name)) || !path_join(path, event->name)) return;
    if (event->mask & (IN_CREATE | IN_MOVED_TO)) {
        send_change(CHANGE_CREATED, is_folder, path);
        if (is_folder && recursive) add_new_tree();
    } else if (event->mask & (IN_DELETE | IN_MOVED_FROM)) {
        send_change(CHANGE_REMOVED, is_folder, path);
        if (is_folder && event->mask & IN_MOVED_FROM) drop_tree();
    } else {
        send_change(CHANGE_MODIFIED, is_folder, path);
    }
}

/* The kernel reports a folder's removal only once nobody holds it, and we do. So ask its parent. */
static void end_if_removed(const struct inotify_event *event, const Place *place) {
    if (!event->len || strcmp(event->name, place->name)) return;
    send_change(CHANGE_REMOVED, true, ".");
    job_done(NULL);
}

void job_watch(const char *asked, Fields *fields) {
    static Place place;
    recursive = take_u8(fields);
    job_check(fields);
    struct stat status;
    place_find(&place, asked, PLACE_FOLLOW);
    root = place_open(&place, &status);
    notifier = must(inotify_init1(0));
    int parent_number = -1;
    if (!S_ISDIR(status.st_mode)) {
        close(root);
        root = place.folder;
        only_name = place.name;
        recursive = false;
    } else if (strcmp(place.path, "/")) {
        parent_number = inotify_add_watch(notifier, descriptor_path(place.folder), IN_DELETE);
    }
    root_number = add_watch(root);
    if (recursive) add_tree(root, ".", false);
    send_change(CHANGE_READY, false, "");
    for (;;) {
        job_wait(notifier);
        size_t size = (size_t)must((int)read(notifier, scratch, CHUNK));
        for (size_t at = 0; at < size;) {
            struct inotify_event *event = (void *)(scratch + at);
            if (event->wd >= 0 && event->wd == parent_number) end_if_removed(event, &place);
            else take_event(event);
            at += sizeof *event + event->len;
        }
    }
}
