/* Resolves paths one name at a time, by descriptor, so the place that is checked is the place that is used.
 */
#pragma once
#include "attributes.h"

typedef struct {
    /* The deepest folder on the way that exists. */
    int folder;
    /* Absolute, and free of links, `.` and `..`. */
    char path[PATH_MAX];
    /* The part of `path` below `folder`: one name, unless parents are missing. It is `.` for the root. */
    const char *name;
} Place;

enum {
    /* Follow a link at the end too. */
    PLACE_FOLLOW = 1,
    PLACE_WRITE = 2,
    /* Missing parents are no error. */
    PLACE_NEW_PARENTS = 4,
};

/* Each grant is `r` or `w` and then a path. */
void place_confine(Bytes grants);
/* Fails the job unless the grants allow this resolved path. */
void place_permit(const char *path, bool write);
/* Fails the job if a read-only grant lies below this resolved path. */
void place_permit_tree(const char *path);
bool path_within(const char *path, const char *folder);

/* Fails the job, or finds a place that the grants allow. Nothing need be there. */
void place_find(Place *place, const char *path, int flags);
bool place_lacks_parents(const Place *place);
/* Makes the missing parents, which get the owner and nothing else of the attributes. */
void place_make_parents(Place *place, const Attributes *attributes);
/* Opens what is there, with O_PATH. */
int place_open(const Place *place, struct stat *status);
/* Opens such a descriptor's file for real, if it is a regular one. */
int reopen_regular(int handle, const struct stat *status, int flags);
