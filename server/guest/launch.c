#include "launch.h"

#define MAX_SENT (64 * KIB)

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(3 * sizeof(int))];
} Descriptors;

bool launch_send(int control, const Launch *launch) {
    if (launch->argv.size + launch->env.size > MAX_SENT) return false;
    struct iovec parts[] = {
        {(void *)launch, sizeof *launch},
        {(void *)launch->argv.data, launch->argv.size},
        {(void *)launch->env.data, launch->env.size},
        {(void *)launch->user, strlen(launch->user) + 1},
        {(void *)launch->cwd, strlen(launch->cwd) + 1},
    };
    Descriptors stdio = {.header = {.cmsg_len = CMSG_LEN(sizeof launch->stdio),
                                    .cmsg_level = SOL_SOCKET,
                                    .cmsg_type = SCM_RIGHTS}};
    memcpy(stdio.space + CMSG_LEN(0), launch->stdio, sizeof launch->stdio);
    struct msghdr message = {
        .msg_iov = parts, .msg_iovlen = COUNT(parts), .msg_control = &stdio, .msg_controllen = sizeof stdio};
    return sendmsg(control, &message, MSG_DONTWAIT) > 0;
}

bool launch_receive(int control, Launch *launch) {
    Descriptors stdio = {0};
    struct iovec parts[] = {{launch, sizeof *launch}, {scratch, CHUNK}};
    struct msghdr message = {
        .msg_iov = parts, .msg_iovlen = COUNT(parts), .msg_control = &stdio, .msg_controllen = sizeof stdio};
    ssize_t size;
    while ((size = recvmsg(control, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {}
    if (size <= 0 || stdio.header.cmsg_len != CMSG_LEN(sizeof launch->stdio)) return false;
    memcpy(launch->stdio, stdio.space + CMSG_LEN(0), sizeof launch->stdio);
    launch->argv.data = scratch;
    launch->env.data = scratch + launch->argv.size;
    launch->user = (const char *)launch->env.data + launch->env.size;
    launch->cwd = launch->user + strlen(launch->user) + 1;
    return true;
}
