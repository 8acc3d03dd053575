/* A job is a child that has taken a user's identity, serves one file request and exits.
 * It blocks freely, and the kernel checks its permissions. */
#pragma once
#include "peer.h"

#include <dirent.h>

/* Takes the fields that follow the path. It ends with job_done or job_fail. */
typedef void Job(const char *path, Fields *fields);

Job job_read, job_write, job_stat, job_list, job_make_dir, job_move, job_remove, job_set_attributes;
Job job_read_tree, job_write_tree, job_watch;

void job_start(Peer *peer, Fields *fields, Job *job);

/* Call it after the last field is taken, and before anything is changed. */
void job_check(const Fields *fields);
/* Frames are gathered, and go out when there are enough or at job_flush. */
void job_send(FrameType type, const void *data, size_t size);
void job_flush(void);
/* Sends a heartbeat if one is due. Long work calls it, and ends there if the server has gone. */
void job_progress(void);
/* Waits until a descriptor is readable, with heartbeats. */
void job_wait(int fd);
/* Returns the next frame's type. Its fields last until the next call. */
uint8_t job_receive(Fields *fields);

/* The path that errors name. The text must stay in place. */
extern const char *job_path;
/* If set, runs before a job ends in failure. */
extern void (*job_undo)(void);

_Noreturn void job_done(const Payload *reply);
/* With no message, the error number's own is used. */
_Noreturn void job_fail(int number, const char *message);
_Noreturn void job_refuse(ErrorKind kind, const char *message);
/* Returns a system call's result, or fails the job if that is negative. */
int must(int result);
void *must_allocate(size_t size);

/* Opens a folder for reading, and follows no link. Returns NULL with errno set. */
DIR *open_folder(int parent, const char *name);
/* Returns the next name but `.` and `..`, or NULL at the end. */
struct dirent *next_entry(DIR *folder);
/* Adds a name to a path of PATH_MAX bytes, if it fits. */
bool path_join(char *path, const char *name);
