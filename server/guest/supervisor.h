/* The child that starts one command, anchors its descendants and reports how it went. */
#pragma once
#include "wire.h"

typedef struct {
    const char *user, *cwd;
    Bytes argv, env;
    bool terminal;
    int stdio[3];
} Launch;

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
    enum { REPORT_STARTED, REPORT_FAILED, REPORT_ENDED } kind;
    /* A pid, a Cause or a wait status. */
    int value;
    char message[500];
} Report;

_Noreturn void supervise(const Launch *launch, int reports);
