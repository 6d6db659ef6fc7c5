/* What the parts of vm.h share. A step returns -1 with errno set if it fails. */
#pragma once

#include <stdio.h>

/* The step in hand, for the message if it fails; and what the verb in hand replies if it succeeds. */
extern char vm_step[128], vm_answer[128];

#define TRY(call, ...)                                  \
    do {                                                \
        snprintf(vm_step, sizeof vm_step, __VA_ARGS__); \
        if ((call) < 0)                                 \
            return -1;                                  \
    } while (0)

/* vm.c */
extern int scratch_disk; /* which no path reaches once the root has been entered */
extern int cgroups;      /* kept open, since a command may unmount them */
int close_keeping_errno(int fd, int result);
int tell_cgroup(const char *path, const char *text);

/* vm_memory.c */
int limit_memory(void);
void shorten_free_lists(void);
int tell_memory(char *const *argv);
int brace(char *const *argv);
int unbrace(char *const *argv);
int shed(char *const *argv);

/* vm_network.c */
int raise_loopback(void);
int raise_card(char *const *argv);
