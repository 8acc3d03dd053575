/* What a supervisor needs in order to start a command, and how that reaches one that already runs. */
#pragma once
#include "wire.h"

typedef struct {
    const char *user, *cwd;
    Bytes argv, env;
    uint64_t tag;
    bool terminal;
    int stdio[3];
} Launch;

/* Never waits. It fails if the supervisor has gone or the launch is large. */
bool launch_send(int control, const Launch *launch);
/* Waits for the next launch, whose texts are then in `scratch`. Returns false if none will come. */
bool launch_receive(int control, Launch *launch);
