/* Stands in for native/agent/vm*.c: the serial port is the descriptor named in SERIAL_FD. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vm.h"

void vm_boot(void)
{
}

int vm_open_channel(bool *listening)
{
    *listening = false;
    return atoi(getenv("SERIAL_FD"));
}

int vm_control(char *const *argv, char *reply, size_t size)
{
    static int calls;
    snprintf(reply, size, "%d %s", ++calls, argv[1] ? argv[1] : "");
    return strcmp(argv[0], "count") ? EINVAL : 0;
}

void vm_hold_processes(bool hold)
{
    (void)hold;
}

bool vm_enter_upper(void)
{
    return false;
}

void vm_join(const char *cgroup, const char *pids, char *const *network)
{
    (void)cgroup, (void)pids, (void)network;
}
