/* Users, from the sandbox's own /etc/passwd and /etc/group. Only children, and start-up, read those. */
#pragma once
#include "base.h"

#define MAX_USER 512

typedef struct {
    uid_t uid;
    gid_t gid;
    /* Whether the gid was asked for by name or number. */
    bool chose_group;
    size_t group_count;
    gid_t groups[256];
    char home[PATH_MAX];
} User;

/* Looks up `user[:group]`. Empty is whoever runs the guest. Returns NULL, or what is wrong. */
const char *user_find(const char *text, User *user);
/* Takes the user's identity for good. Safe after vfork. Returns false with errno set. */
bool user_become(const User *user);
