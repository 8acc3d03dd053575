/* Gets supervisors for commands. A fork costs as much as a small command does, so a supervisor that has
 * no descendants left is kept for a while, and takes the next one. */
#pragma once
#include "supervisor.h"

typedef struct {
    /* Zero if there is none. */
    pid_t pid;
    /* Launches go here. Closing it tells the supervisor to exit once it is alone. */
    int control;
} Supervisor;

/* Has a supervisor start the command. Returns false with errno set. */
bool supervisor_assign(Supervisor *supervisor, const Launch *launch, int reports);
/* Takes back a supervisor that is alone, or has ended. */
void supervisor_release(Supervisor *supervisor, bool alive);
/* Call it with every child that has ended. */
void spare_child_changed(pid_t pid);
