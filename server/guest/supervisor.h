/* The child that starts a command, anchors its descendants and reports how it went. */
#pragma once
#include "launch.h"

/* The same numbers as ProcessResult.FailedToStart.Cause. */
typedef enum {
    CAUSE_OTHER,
    CAUSE_NOT_FOUND,
    CAUSE_NOT_EXECUTABLE,
    CAUSE_BAD_CWD,
    CAUSE_BAD_USER,
    CAUSE_NO_RESOURCES,
} Cause;

/* Small enough for a pipe to carry it whole. */
typedef struct {
    pid_t supervisor;
    enum { REPORT_STARTED, REPORT_FAILED, REPORT_ENDED, REPORT_NOTHING } kind;
    /* A pid, a Cause or a wait status. */
    int value;
    /* No descendant is left, and the supervisor is free for another command. */
    bool alone;
    char message[500];
} Report;

_Noreturn void supervise(Launch launch, int control, int reports);
