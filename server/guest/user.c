#include "user.h"

#include <sys/syscall.h>

#define MAX_TABLE (16 * MIB)
#define LARGEST_ID (UINT32_MAX - 1)

/* Returns a table's text for the caller to free, or NULL. */
static char *read_table(const char *path) {
    struct stat status;
    char *text = NULL;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0) return NULL;
    if (!fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_size <= MAX_TABLE)
        text = malloc((size_t)status.st_size + 1);
    if (text) {
        ssize_t size = read_all(fd, text, (size_t)status.st_size);
        text[MOST(size, 0)] = 0;
    }
    close(fd);
    return text;
}

/* Splits the next line in place. Missing columns are empty. */
static bool next_row(char **table, char *columns[], size_t count) {
    char *line = strsep(table, "\r\n");
    if (!line) return false;
    for (size_t i = 0; i < count; i++) columns[i] = line ? strsep(&line, ":") : "";
    return true;
}

static bool lists(char *members, const char *name) {
    for (char *member; *members && (member = strsep(&members, ","));) {
        if (!strcmp(member, name)) return true;
        if (!members) break;
    }
    return false;
}

/* Fills in the user, and its name if it has one. As in Docker, a number with no entry has group 0. */
static bool find_account(const char *wanted, User *user, char name[MAX_USER + 1]) {
    uint64_t number = geteuid(), uid, gid;
    bool numeric = !*wanted || parse_number(wanted, LARGEST_ID, &number), found = false;
    char *table = read_table("/etc/passwd"), *rest = table, *row[6];
    while (!found && next_row(&rest, row, COUNT(row))) {
        if (!parse_number(row[2], LARGEST_ID, &uid) || !parse_number(row[3], LARGEST_ID, &gid)) continue;
        if (numeric ? uid != number : strcmp(row[0], wanted) != 0) continue;
        found = true;
        user->uid = (uid_t)uid;
        user->gid = (gid_t)gid;
        snprintf(user->home, sizeof user->home, "%s", row[5]);
        snprintf(name, MAX_USER + 1, "%s", row[0]);
    }
    free(table);
    if (!found && numeric) user->uid = (uid_t)number;
    return found || numeric || !strcmp(wanted, "root");
}

static bool find_group(const char *wanted, User *user) {
    uint64_t gid = 0;
    bool found = parse_number(wanted, LARGEST_ID, &gid);
    char *table = found ? NULL : read_table("/etc/group"), *rest = table, *row[3];
    while (!found && next_row(&rest, row, COUNT(row)))
        found = !strcmp(row[0], wanted) && parse_number(row[2], LARGEST_ID, &gid);
    free(table);
    user->gid = found ? (gid_t)gid : 0;
    return found || !strcmp(wanted, "root");
}

static void find_memberships(const char *name, User *user) {
    uint64_t gid;
    char *table = read_table("/etc/group"), *rest = table, *row[4];
    while (user->group_count < COUNT(user->groups) && next_row(&rest, row, COUNT(row)))
        if (lists(row[3], name) && parse_number(row[2], LARGEST_ID, &gid))
            user->groups[user->group_count++] = (gid_t)gid;
    free(table);
}

const char *user_find(const char *text, User *user) {
    char wanted[MAX_USER + 1], name[MAX_USER + 1] = "";
    snprintf(wanted, sizeof wanted, "%s", text);
    char *group = strchr(wanted, ':');
    if (group) *group++ = 0;
    user->uid = user->gid = 0;
    user->group_count = 0;
    user->home[0] = 0;
    user->chose_group = group && *group;
    if (!find_account(wanted, user, name)) return "there is no such user in /etc/passwd";
    if (user->chose_group) return find_group(group, user) ? NULL : "there is no such group in /etc/group";
    if (*name) find_memberships(name, user);
    /* A guest that is not root cannot change its group, and need not. */
    if (user->uid && user->uid == geteuid()) user->gid = getegid();
    return NULL;
}

bool user_become(const User *user) {
    /* Raw calls, because the C library's would try to reach the parent's threads. */
    if (syscall(SYS_setgroups, user->group_count, user->groups) && user->uid != geteuid()) return false;
    return !syscall(SYS_setresgid, user->gid, user->gid, user->gid) &&
           !syscall(SYS_setresuid, user->uid, user->uid, user->uid);
}
