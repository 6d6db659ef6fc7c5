/*
 * The agent starts from the initramfs and touches no drive until the host says "root". A machine
 * saved before then can be restored on any image.
 */
#include "vm.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <net/route.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <linux/random.h>
#include <linux/vm_sockets.h>

#include "process.h"

#define VSOCK_PORT 52
#define CGROUP "/sys/fs/cgroup"
#define STILL_MILLISECONDS 5000

/* The step in hand, for the message if it fails. */
static char step[128];
/* What the verb in hand replies if it succeeds. */
static char answer[128];

#define TRY(call, ...)                            \
    do {                                          \
        snprintf(step, sizeof step, __VA_ARGS__); \
        if ((call) < 0)                           \
            return -1;                            \
    } while (0)

/* The scratch disk, which no path reaches once the root has been entered. */
static int scratch_disk = -1;
/* Kept open, since a command may unmount it. */
static int cgroups = -1;

static int close_keeping_errno(int fd, int result)
{
    int error = errno;
    close(fd);
    errno = error;
    return result;
}

static int tell_cgroup(const char *path, const char *text)
{
    int fd = openat(cgroups, path, O_WRONLY | O_CLOEXEC);
    return fd < 0 ? -1 : close_keeping_errno(fd, (int)write(fd, text, strlen(text)));
}

static int mount_at(const char *path, const char *source, const char *type, unsigned long flags,
                    const char *options)
{
    mkdir(path, 0755);
    TRY(mount(source, path, type, flags, options), "mount %s on %s", source, path);
    return 0;
}

static void load_modules(void)
{
    glob_t found;
    if (glob("/modules/*.ko", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int fd = open(found.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        /* A driver for hardware that this VMM lacks may refuse. One that matters is missed later. */
        if (syscall(SYS_finit_module, fd, "", 0) < 0)
            perror(found.gl_pathv[i]);
        close(fd);
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
}

/*
 * A kernel that is itself out of memory can thrash for minutes before it kills anything. One that enforces
 * a cgroup's limit kills at once. So the limit lies just below what the machine has.
 */
static int limit_memory(void)
{
    char text[256] = "";
    int fd = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || close_keeping_errno(fd, (int)read(fd, text, sizeof text - 1)) < 0)
        return -1;
    const char *available = strstr(text, "MemAvailable:");
    long long kib = available ? atoll(strchr(available, ':') + 1) : 0;
    snprintf(text, sizeof text, "%lldK", kib - kib / 128 - 4096);
    return tell_cgroup("sandbox/memory.max", text);
}

/* By default some 50 MiB of freed pages wait on per-CPU lists, where neither a balloon nor a report finds them. */
static void shorten_free_lists(void)
{
    int fd = open("/proc/sys/vm/percpu_pagelist_high_fraction", O_WRONLY | O_CLOEXEC);
    if (fd < 0) /* before Linux 5.14 they are short anyway */
        return;
    dprintf(fd, "512");
    close(fd);
}

static int raise_loopback(void)
{
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return fd < 0 ? -1 : close_keeping_errno(fd, ioctl(fd, SIOCSIFFLAGS, &request));
}

static int boot(void)
{
    const unsigned long plain = MS_NOSUID | MS_NODEV | MS_NOEXEC;
    if (mount_at("/dev", "dev", "devtmpfs", MS_NOSUID, NULL) < 0 ||
        mount_at("/dev/pts", "devpts", "devpts", MS_NOSUID, "ptmxmode=0666,mode=0620,gid=5") < 0 ||
        mount_at("/dev/shm", "shm", "tmpfs", MS_NOSUID | MS_NODEV, NULL) < 0 ||
        mount_at("/dev/mqueue", "mqueue", "mqueue", plain, NULL) < 0 ||
        mount_at("/proc", "proc", "proc", plain, NULL) < 0 ||
        mount_at("/sys", "sysfs", "sysfs", plain, NULL) < 0 ||
        mount_at(CGROUP, "cgroup", "cgroup2", plain, NULL) < 0)
        return -1;
    TRY(symlink("/proc/self/fd", "/dev/fd") | symlink("fd/0", "/dev/stdin") |
            symlink("fd/1", "/dev/stdout") | symlink("fd/2", "/dev/stderr"),
        "link /dev/fd");
    TRY(cgroups = open(CGROUP, O_PATH | O_CLOEXEC), "open the cgroups");
    TRY(tell_cgroup("cgroup.subtree_control", "+pids +memory"), "enable the controllers");
    TRY(mkdir(CGROUP "/sandbox", 0755), "make the cgroup");
    TRY(tell_cgroup("sandbox/cgroup.procs", "1"), "enter the cgroup");
    TRY(raise_loopback(), "raise the loopback interface");
    load_modules();
    shorten_free_lists();
    TRY(limit_memory(), "limit the memory");
    return 0;
}

void vm_boot(void)
{
    if (boot() < 0) {
        perror(step);
        exit(1);
    }
}

static int listen_on_vsock(void)
{
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
    int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || listen(fd, 8) < 0)
        return -1;
    return fd;
}

/* The driver learns of its ports from the VMM some time after it has loaded. */
static int open_serial_port(void)
{
    for (int tries = 0; tries < 10000; tries++) {
        glob_t found;
        if (glob("/dev/vport*", 0, NULL, &found) == 0) {
            int fd = open(found.gl_pathv[0], O_RDWR | O_CLOEXEC | O_NONBLOCK);
            globfree(&found);
            if (fd >= 0)
                return fd;
        }
        usleep(2000);
    }
    errno = ENODEV;
    return -1;
}

int vm_open_channel(bool *listening)
{
    /* The kernel hands init the words of its command line that it does not know. */
    *listening = getenv("dsec_vsock") != NULL;
    return *listening ? listen_on_vsock() : open_serial_port();
}

/* root PIDS SCRATCH LAYER...: stacks the layers, topmost first, and makes them the root. */
static int enter_root(char *const *argv)
{
    char options[512] = "upperdir=/scratch/upper,workdir=/scratch/work,"
                        "index=off,metacopy=off,redirect_dir=off,lowerdir=";
    TRY(tell_cgroup("sandbox/pids.max", argv[0]), "limit the processes");
    if (mount_at("/scratch", argv[1], "ext4", MS_NOATIME, "noinit_itable,nobarrier") < 0)
        return -1;
    TRY(scratch_disk = open("/scratch", O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open the scratch disk");
    for (int i = 0; argv[2 + i] && i < 16; i++) {
        char path[16];
        snprintf(path, sizeof path, "/layer%d", i);
        if (mount_at(path, argv[2 + i], "erofs", MS_RDONLY, NULL) < 0)
            return -1;
        strcat(strcat(options, i ? ":" : ""), path);
    }
    if (mount_at("/new", "overlay", "overlay", 0, options) < 0)
        return -1;
    TRY(chdir("/new"), "enter the root");
    static const char *const kept[] = {"/dev", "/proc", "/sys"};
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++) {
        mkdir(kept[i] + 1, 0755);
        TRY(mount(kept[i], kept[i] + 1, NULL, MS_MOVE, NULL), "move %s into the root", kept[i]);
    }
    TRY(mount(".", "/", NULL, MS_MOVE, NULL), "move the root");
    TRY(chroot("."), "change the root");
    return 0;
}

static int reseed(const char *seed)
{
    struct {
        int bits, size;
        char bytes[128];
    } entropy = {.bits = 256};
    entropy.size = (int)strnlen(seed, sizeof entropy.bytes);
    memcpy(entropy.bytes, seed, (size_t)entropy.size);
    /* Opened before any command has run, since one may delete the node. */
    static int random = -1;
    if (random < 0 && (random = open("/dev/urandom", O_WRONLY | O_CLOEXEC)) < 0)
        return -1;
    return ioctl(random, RNDADDENTROPY, &entropy) < 0 ? -1 : ioctl(random, RNDRESEEDCRNG);
}

/* wake NANOSECONDS SEED HOSTNAME: renews what a restored machine shares with its save and its siblings. */
static int wake(char *const *argv)
{
    long long now = atoll(argv[0]);
    struct timespec time = {.tv_sec = now / 1000000000, .tv_nsec = now % 1000000000};
    TRY(clock_settime(CLOCK_REALTIME, &time), "set the clock");
    TRY(reseed(argv[1]), "reseed the random pool");
    TRY(sethostname(argv[2], strlen(argv[2])), "set the host name");
    return 0;
}

static struct sockaddr ipv4(const char *text)
{
    union {
        struct sockaddr_in ipv4;
        struct sockaddr any;
    } address = {.ipv4 = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(text)}};
    return address.any;
}

static int configure_card(int fd, char *const *argv)
{
    struct ifreq card = {.ifr_name = "eth0"};
    glob_t found; /* a system that boots by itself may have renamed it */
    if (getpid() != 1 && glob("/sys/class/net/*/device", 0, NULL, &found) == 0) {
        sscanf(found.gl_pathv[0], "/sys/class/net/%15[^/]", card.ifr_name);
        globfree(&found);
    }
    card.ifr_addr = ipv4(argv[0]);
    TRY(ioctl(fd, SIOCSIFADDR, &card), "give eth0 its address");
    card.ifr_netmask = ipv4(argv[1]);
    TRY(ioctl(fd, SIOCSIFNETMASK, &card), "give eth0 its netmask");
    card.ifr_flags = IFF_UP | IFF_MULTICAST;
    TRY(ioctl(fd, SIOCSIFFLAGS, &card), "raise eth0");
    struct rtentry route = {
        .rt_dst = ipv4("0.0.0.0"), .rt_gateway = ipv4(argv[2]), .rt_flags = RTF_UP | RTF_GATEWAY};
    TRY(ioctl(fd, SIOCADDRT, &route) < 0 && errno != EEXIST ? -1 : 0, "add the default route");
    return 0;
}

/* network ADDRESS NETMASK GATEWAY: raises the network card. It may be repeated. */
static int raise_card(char *const *argv)
{
    int fd;
    TRY(fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket");
    return close_keeping_errno(fd, configure_card(fd, argv));
}

static int bound_commands(const char *cgroup, const char *pids)
{
    TRY(cgroups = open(cgroup, O_PATH | O_CLOEXEC), "open the cgroups");
    TRY(faccessat(cgroups, "cgroup.subtree_control", W_OK, 0), "find a cgroup of version 2");
    mkdirat(cgroups, "sandbox", 0755);
    TRY(tell_cgroup("sandbox/cgroup.procs", "0"), "enter the cgroup");
    TRY(tell_cgroup("cgroup.subtree_control", "+pids +memory"), "enable the controllers");
    TRY(tell_cgroup("sandbox/pids.max", pids), "limit the processes");
    TRY(limit_memory(), "limit the memory");
    return 0;
}

void vm_join(const char *cgroup, const char *pids, char *const *network)
{
    scratch_disk = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (bound_commands(cgroup, pids) < 0)
        perror(step);
    if (raise_loopback() < 0 || raise_card(network) < 0)
        perror("raise the network");
}

/* sync: puts every file on the scratch disk, so that the disk can be read without this memory. */
static int sync_scratch(char *const *argv)
{
    (void)argv;
    if (getpid() != 1)
        sync(); /* a bootable disk may hold several file systems */
    TRY(syncfs(scratch_disk), "write the scratch disk back");
    return 0;
}

/* What the host gave with `brace`, or -1. */
static long long brace_note = -1;
static bool overcommit_changed;

static long long figure(const char *meminfo, const char *name)
{
    const char *line = strstr(meminfo, name);
    return line ? atoll(line + strlen(name)) : 0;
}

/* memory: replies with the KiB in all, free, and in active and inactive page cache, and with the brace's note. */
static int tell_memory(char *const *argv)
{
    (void)argv;
    char text[1024];
    TRY(proc_read("meminfo", text, sizeof text) - 1, "read meminfo");
    snprintf(answer, sizeof answer, "%lld %lld %lld %lld %lld", figure(text, "MemTotal:"),
             figure(text, "MemFree:"), figure(text, "Active(file):"), figure(text, "Inactive(file):"),
             brace_note);
    return 0;
}

/* Changes the kernel's overcommit policy if it is `from`. A failure leaves only large mappings at risk. */
static bool change_overcommit(char from, char to)
{
    char policy = 0;
    int fd = openat(proc_fd, "sys/vm/overcommit_memory", O_RDWR | O_CLOEXEC);
    bool changed = pread(fd, &policy, 1, 0) == 1 && policy == from && pwrite(fd, &to, 1, 0) == 1;
    close(fd);
    return changed;
}

/* brace BYTES NOTE: until `unbrace`, commands that grow by more are slowed, so that a balloon kills none. */
static int brace(char *const *argv)
{
    char text[32] = "";
    int fd;
    TRY(fd = openat(cgroups, "sandbox/memory.current", O_RDONLY | O_CLOEXEC), "open the cgroup");
    TRY(close_keeping_errno(fd, (int)read(fd, text, sizeof text - 1)), "read the cgroup");
    snprintf(text, sizeof text, "%lld", atoll(text) + atoll(argv[0]));
    TRY(tell_cgroup("sandbox/memory.high", text), "brace the cgroup");
    brace_note = atoll(argv[1]);
    /* By default the kernel refuses a mapping that is larger than what the balloon has left. */
    overcommit_changed |= change_overcommit('0', '1');
    return 0;
}

static int unbrace(char *const *argv)
{
    (void)argv;
    brace_note = -1;
    if (overcommit_changed)
        change_overcommit('1', '0');
    overcommit_changed = false;
    TRY(tell_cgroup("sandbox/memory.high", "max"), "release the cgroup");
    return 0;
}

/* shed BYTES: drops up to so much page cache, the coldest first. Falling short is no failure. */
static int shed(char *const *argv)
{
    syncfs(scratch_disk);
    tell_cgroup("sandbox/memory.reclaim", argv[0]);
    return 0;
}

/* A guest that has rearranged its cgroups is read while it runs. */
void vm_hold_processes(bool hold)
{
    static int holds;
    holds += hold ? 1 : -1;
    if (holds && tell_cgroup("cgroup.procs", "1") > 0)
        tell_cgroup("sandbox/cgroup.freeze", "1");
    if (!holds && tell_cgroup("sandbox/cgroup.freeze", "0") > 0)
        tell_cgroup("sandbox/cgroup.procs", "1");
}

bool vm_enter_upper(void)
{
    struct pollfd events = {.fd = openat(cgroups, "sandbox/cgroup.events", O_RDONLY), .events = POLLPRI};
    char text[64] = "";
    while (pread(events.fd, text, sizeof text - 1, 0) > 0 && !strstr(text, "frozen 1") &&
           poll(&events, 1, STILL_MILLISECONDS) > 0)
        continue;
    return fchdir(scratch_disk) == 0 && chdir("upper") == 0;
}

int vm_control(char *const *argv, char *reply, size_t size)
{
    static const struct {
        const char *name;
        size_t arguments;
        int (*run)(char *const *);
    } verbs[] = {
        {"root", 3, enter_root},    {"wake", 3, wake},   {"sync", 0, sync_scratch}, {"network", 3, raise_card},
        {"memory", 0, tell_memory}, {"brace", 2, brace}, {"unbrace", 0, unbrace},   {"shed", 1, shed},
    };

    size_t count = 0;
    while (argv[count])
        count++;
    for (size_t i = 0; i < sizeof verbs / sizeof *verbs; i++) {
        if (count <= verbs[i].arguments || strcmp(argv[0], verbs[i].name) != 0)
            continue;
        *answer = 0;
        int error = verbs[i].run(argv + 1) < 0 ? errno : 0;
        snprintf(reply, size, "%s", error ? step : answer);
        return error;
    }
    snprintf(reply, size, "unknown verb");
    return EINVAL;
}
