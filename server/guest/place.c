#include "place.h"

#include "job.h"

#define MAX_LINKS 40
#define FOLDER_HANDLE (O_PATH | O_DIRECTORY | O_NOFOLLOW)

static bool confined;
static Bytes all_grants;

void place_confine(Bytes grants) {
    confined = true;
    all_grants = grants;
}

bool path_within(const char *path, const char *folder) {
    size_t length = strcmp(folder, "/") ? strlen(folder) : 0;
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

void place_permit(const char *path, bool write) {
    const char *deepest = "";
    Bytes grants = all_grants;
    for (const char *grant; (grant = next_text(&grants));)
        if (*grant && path_within(path, grant + 1) && strlen(grant) + (*grant != 'w') > strlen(deepest))
            deepest = grant;
    if (confined && !*deepest) job_fail(EACCES, "it is outside the folders that file calls may use");
    if (confined && write && *deepest != 'w') job_fail(EACCES, "file calls may only read there");
}

void place_permit_tree(const char *path) {
    Bytes grants = all_grants;
    for (const char *grant; (grant = next_text(&grants));)
        if (*grant == 'r' && path_within(grant + 1, path)) job_fail(EACCES, "it holds a read-only grant");
}

/* What lies outside the grants must not show, even as the choice of an error. */
_Noreturn static void fail_at(const Place *place, const char *rest, int error) {
    Bytes grants = all_grants;
    bool towards_grant = false;
    char whole[PATH_MAX];
    strcpy(whole, place->path);
    if (!strstr(rest, "..") && path_join(whole, rest))
        for (const char *grant; (grant = next_text(&grants));)
            towards_grant |= *grant && path_within(whole, grant + 1);
    if (!towards_grant) place_permit(place->path, false);
    job_fail(error, NULL);
}

static void enter(Place *place, int folder) {
    close_fd(&place->folder);
    place->folder = folder;
}

/* Puts `head` in front of what is still to be walked, and starts over if it is absolute. */
static void redirect(Place *place, char *pending, const char *head, const char *rest) {
    char joined[PATH_MAX];
    int size = snprintf(joined, sizeof joined, "%s/%s", head, rest);
    if (size - !*rest >= PATH_MAX) fail_at(place, "", ENAMETOOLONG);
    strcpy(pending, joined);
    if (*pending != '/') return;
    enter(place, must(open("/", FOLDER_HANDLE)));
    strcpy(place->path, "/");
}

static char *take_name(char **rest) {
    char *name = *rest + strspn(*rest, "/");
    *rest = strchrnul(name, '/');
    while (**rest == '/') *(*rest)++ = 0;
    return name;
}

/* The folder at the end of `path` does not exist, and so nothing below it does. */
static void add_missing(Place *place, char *rest) {
    while (*rest) {
        const char *name = take_name(&rest);
        if (!strcmp(name, "..")) fail_at(place, "", ENOENT);
        if (strlen(name) > NAME_MAX || (strcmp(name, ".") && !path_join(place->path, name)))
            fail_at(place, "", ENAMETOOLONG);
    }
}

static void walk(Place *place, const char *path, int flags) {
    char pending[PATH_MAX], target[PATH_MAX], *rest = pending;
    redirect(place, pending, path, "");
    for (int links = 0;;) {
        const char *name = take_name(&rest);
        bool up = !strcmp(name, ".."), here = !strcmp(name, ".");
        if (!*name) {
            place->name = ".";
            return;
        }
        if (here && *rest) continue;
        if (up || here) {
            /* The kernel's `..` would follow a folder that was moved meanwhile, so walk down again. */
            if (up) strrchr(place->path, '/')[1] = 0;
            redirect(place, pending, place->path, rest);
            rest = pending;
            continue;
        }
        size_t length = strlen(place->path);
        if (!path_join(place->path, name)) fail_at(place, "", ENAMETOOLONG);
        place->name = strrchr(place->path, '/') + 1;
        int folder = *rest ? openat(place->folder, name, FOLDER_HANDLE) : -1, error = errno;
        if (folder >= 0) {
            enter(place, folder);
            continue;
        }
        bool follow = *rest || flags & PLACE_FOLLOW;
        ssize_t size = follow ? readlinkat(place->folder, name, target, sizeof target - 1) : -1;
        if (size <= 0) {
            if (*rest && (error != ENOENT || !(flags & PLACE_NEW_PARENTS))) fail_at(place, rest, error);
            add_missing(place, rest);
            return;
        }
        if (++links > MAX_LINKS) fail_at(place, "", ELOOP);
        target[size] = place->path[length] = 0;
        redirect(place, pending, target, rest);
        rest = pending;
    }
}

void place_find(Place *place, const char *path, int flags) {
    if (*path != '/') job_refuse(ERROR_INVALID, "a path must be absolute");
    place->folder = -1;
    *place->path = 0;
    walk(place, path, flags);
    place_permit(place->path, flags & PLACE_WRITE);
}

bool place_lacks_parents(const Place *place) {
    return strchr(place->name, '/');
}

void place_make_parents(Place *place, const Attributes *attributes) {
    for (char *slash; (slash = strchr(place->name, '/')); place->name = slash + 1) {
        *slash = 0;
        bool made = !mkdirat(place->folder, place->name, 0777);
        if (!made && errno != EEXIST) job_fail(errno, NULL);
        enter(place, must(openat(place->folder, place->name, FOLDER_HANDLE)));
        if (made) apply_owner(place->folder, attributes);
        *slash = '/';
    }
}

int place_open(const Place *place, struct stat *status) {
    int handle = must(openat(place->folder, place->name, O_PATH | O_NOFOLLOW));
    must(fstat(handle, status));
    return handle;
}

int reopen_regular(int handle, const struct stat *status, int flags) {
    if (S_ISDIR(status->st_mode)) job_fail(EISDIR, NULL);
    if (!S_ISREG(status->st_mode)) job_fail(EINVAL, "it is not a regular file");
    return must(open(descriptor_path(handle), flags | O_NONBLOCK));
}
