/*
 * Preloaded into QEMU, so that it can map the guest's memory privately from a file that all clones share.
 *
 * QEMU opens that file for writing, and when the balloon takes a page it punches a hole there before it
 * drops its own copy; if the hole fails, it frees nothing. Here the file is opened read-only, and the hole
 * succeeds without effect. The mapping is private even if QEMU was told to share it, which is how a migration
 * is made to leave the memory out.
 */
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int memory = -1;

static int open_file(const char *path, int flags, mode_t mode)
{
    if (strcmp(path, "memory") == 0)
        return memory = (int)syscall(SYS_open, path, O_RDONLY);
    return (int)syscall(SYS_open, path, flags, mode);
}

int open64(const char *path, int flags, ...)
{
    va_list more;
    va_start(more, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, mode_t) : 0;
    va_end(more);
    return open_file(path, flags, mode);
}

/* What a program built with _FORTIFY_SOURCE calls when it gives no mode. */
int __open64_2(const char *path, int flags)
{
    return open_file(path, flags, 0);
}

int fallocate64(int fd, int mode, off64_t offset, off64_t length)
{
    return fd == memory ? 0 : (int)syscall(SYS_fallocate, fd, mode, offset, length);
}

void *mmap64(void *address, size_t length, int protection, int flags, int fd, off64_t offset)
{
    if (fd >= 0 && fd == memory)
        flags = (flags & ~MAP_TYPE) | MAP_PRIVATE;
    return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}
