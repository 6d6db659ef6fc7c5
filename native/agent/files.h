/* What the operations on files and trees share. They run in the agent itself, a bounded step at a time.
 * The strings of their requests are the user and an absolute path. */
#pragma once

#include <sys/stat.h>

#include "op.h"
#include "users.h"

/* Returned by a step in place of an errno: it is not finished. */
enum { UNFINISHED = -1 };

/* The first member of the state of each such operation. */
struct job {
    struct identity identity;
    bool begun;
    int fd; /* -1 when closed */
};

/* Runs `begin` once and then `step`, as the request's user. `begin` returns 0 to go on, or an errno;
 * `step` returns UNFINISHED, or how the operation ends. */
void job_advance(struct op *op, int (*begin)(struct op *), int (*step)(struct op *));
void job_clean_up(struct op *op);
/* Writes at most `*left` bytes of the input to the job's file, and counts them off. 0 or an errno. */
int job_write(struct op *op, uint64_t *left);

/* As `mkdir -p`, of the path or else of its parent. 0 or an errno. */
int make_directories(const char *path, bool with_last);
/* As openat, but not through /proc/1/fd, where the agent alone may go: it holds files of the host. */
int open_path(int directory, const char *path, int flags);
/* Fails with EISDIR or EINVAL for anything but a plain file, and so never waits on a FIFO or a device. */
int open_plain(int directory, const char *path, int flags, struct stat *info);
