/*
 * Freezes a cgroup whose memory reaches a mark. cgroup v1 has no limit that only stalls: at a hard one it
 * kills, or else fails system calls. This is a process of its own so that it acts within microseconds, and
 * goes on while the node is down. It ends when the node has gone and no cgroup that it watches is left.
 */
#include "tripwire.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "memory.h"

enum { ORDERS = STDIN_FILENO, REPORTS = STDOUT_FILENO, ORPHAN_MILLISECONDS = 5000 };
enum { CROSSINGS, USAGE, FREEZER, DESCRIPTORS };

/* With descriptors, it adds a wire. Without, it removes the key's wires at all other marks. */
struct order {
    uint64_t key, mark;
};

struct wire {
    struct wire *next;
    struct order order;
    int fds[DESCRIPTORS];
};

static struct wire *wires;
static int poller;

static void drop(struct wire **link)
{
    struct wire *wire = *link;
    *link = wire->next;
    epoll_ctl(poller, EPOLL_CTL_DEL, wire->fds[CROSSINGS], NULL); /* the node may still have it open */
    for (int i = 0; i < DESCRIPTORS; i++)
        close(wire->fds[i]);
    free(wire);
}

/* False if its cgroup is gone. The kernel signals that too, and a crossing in either direction. */
static bool check(const struct wire *wire)
{
    char text[32] = "";
    if (pread(wire->fds[USAGE], text, sizeof text - 1, 0) < 0)
        return false;
    if (strtoull(text, NULL, 10) < wire->order.mark)
        return true;
    if (pwrite(wire->fds[FREEZER], "FROZEN", 6, 0) < 0)
        return errno != ENODEV;
    /* A node that misses this finds out when it next measures the cgroup. */
    (void)!write(REPORTS, &wire->order.key, sizeof wire->order.key);
    return true;
}

/* False once the node has gone. */
static bool take_order(void)
{
    struct wire wire = {.next = wires};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof wire.fds)];
    struct msghdr message = {.msg_iov = &(struct iovec){&wire.order, sizeof wire.order},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (recvmsg(ORDERS, &message, 0) != sizeof wire.order)
        return false;
    if (message.msg_flags & MSG_CTRUNC)
        errx(1, "the tripwire has run out of descriptors");
    struct cmsghdr *passed = CMSG_FIRSTHDR(&message);
    if (!passed) {
        for (struct wire **link = &wires; *link;)
            if ((*link)->order.key == wire.order.key && (*link)->order.mark != wire.order.mark)
                drop(link);
            else
                link = &(*link)->next;
        return true;
    }
    memcpy(wire.fds, CMSG_DATA(passed), sizeof wire.fds);
    wires = memcpy(allocate(sizeof wire), &wire, sizeof wire);
    if (epoll_ctl(poller, EPOLL_CTL_ADD, wire.fds[CROSSINGS],
                  &(struct epoll_event){EPOLLIN | EPOLLET, {.ptr = wires}}))
        err(1, "the tripwire cannot watch a cgroup");
    return true;
}

/* Checks one wire, or all if it is NULL. */
static void tend(const struct wire *only)
{
    if (only && check(only))
        return;
    for (struct wire **link = &wires; *link;)
        if (only ? *link == only : !check(*link))
            drop(link);
        else
            link = &(*link)->next;
}

void tripwire_serve(void)
{
    signal(SIGPIPE, SIG_IGN);
    fcntl(REPORTS, F_SETFL, O_NONBLOCK);
    /* Where these are refused it still works, and lets a sandbox get a little further. */
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});
    int score = open("/proc/self/oom_score_adj", O_WRONLY);
    dprintf(score, "-1000");
    close(score);
    if (chdir("/") || (poller = epoll_create1(0)) < 0 ||
        epoll_ctl(poller, EPOLL_CTL_ADD, ORDERS, &(struct epoll_event){.events = EPOLLIN}))
        err(1, "the tripwire cannot start");
    for (bool orphaned = false; !orphaned || wires;) {
        struct epoll_event event; /* one at a time, since handling it may free the wire of another */
        int count = epoll_wait(poller, &event, 1, orphaned ? ORPHAN_MILLISECONDS : -1);
        if (count <= 0 || event.data.ptr)
            tend(count > 0 ? event.data.ptr : NULL);
        else if ((orphaned = !take_order()))
            epoll_ctl(poller, EPOLL_CTL_DEL, ORDERS, NULL);
    }
    exit(0);
}
