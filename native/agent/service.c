/* The agent as a service of a system that boots by itself. The host names the port
 * "org.dsec.agent:PIDS:ADDRESS:NETMASK:GATEWAY", so that each boot knows these before the first command. */
#include "service.h"

#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "vm.h"

#define PORT_NAME "org.dsec.agent:"

/* An import looks for this in a disk. Aligned, so that it lies in one sector. */
__attribute__((used, aligned(32))) static const char mark[] = "\0dsec-agent\0service\0mark 1";

static bool read_line(const char *path, const char *start, char *line, int size)
{
    FILE *file = fopen(path, "re");
    bool found = false;
    while (file && !found && fgets(line, size, file))
        found = strncmp(line, start, strlen(start)) == 0;
    if (file)
        fclose(file);
    line[found ? strcspn(line, "\n") : 0] = '\0';
    return found;
}

static int open_port(char *name, int size)
{
    glob_t ports;
    if (glob("/sys/class/virtio-ports/*/name", 0, NULL, &ports) != 0)
        return -1;
    int fd = -1;
    for (size_t i = 0; i < ports.gl_pathc && fd < 0; i++) {
        char device[64] = "/dev/";
        if (read_line(ports.gl_pathv[i], PORT_NAME, name, size) &&
            sscanf(ports.gl_pathv[i], "/sys/class/virtio-ports/%32[^/]", device + strlen(device)) == 1)
            fd = open(device, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    }
    globfree(&ports);
    return fd;
}

int service_start(void)
{
    char name[256], line[256], cgroup[300];
    int fd;
    for (int tries = 0; (fd = open_port(name, sizeof name)) < 0; tries++) {
        if (tries == 1000)
            errx(1, "no port to the host: this is no sandbox, the agent runs already, "
                    "or the driver virtio_console is not loaded");
        usleep(10000);
    }
    char *rest = name + strlen(PORT_NAME), *settings[4];
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (!(settings[i] = strsep(&rest, ":")))
            errx(1, "the port's name is cut short");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    bool unified = read_line("/proc/self/cgroup", "0::", line, sizeof line);
    snprintf(cgroup, sizeof cgroup, "/sys/fs/cgroup%s", unified ? line + 3 : "");
    vm_join(cgroup, settings[0], settings + 1);
    return fd;
}
