/* A new file that takes its place only when it is whole. A job has one at a time. */
#pragma once
#include "base.h"

/* Returns a descriptor, or -1 with errno set. Until it is published, a failure of the job removes it. */
int draft_open(int folder);
/* Gives the draft a name. Returns false with errno set, and the draft can then still be read. */
bool draft_publish(int fd, int folder, const char *name, bool replace);
void draft_discard(void);

/* A name that nothing has. It lasts until the next call. */
const char *temporary_name(void);
/* rename, which without `replace` fails on a name that is taken. */
int rename_at(int from_folder, const char *from, int to_folder, const char *to, bool replace);
/* Copies from the current offset to the end, or fails the job. */
void copy_content(int from, int to);
/* Fails the job if the file system has kept an error for the close, as those on a network do. */
void confirm_written(int fd);
