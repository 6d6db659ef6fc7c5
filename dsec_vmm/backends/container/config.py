"""The OCI runtime configuration of a container."""

import os
import resource

from dsec.spec import Spec
from dsec_vmm import agent
from dsec_vmm.backends.container.seccomp import FILTER
from dsec_vmm.linux import cgroup

AGENT_SOCKET_FD = 3

# Docker's default set, without MKNOD. The cgroup would keep the container from opening a disk's node, but not a user
# of the host, who can reach it through /proc/PID/root of a process in the container that has the same uid.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL"),
        *("NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
]
_MASKED = [
    *(f"/proc/{name}" for name in ("acpi", "asound", "interrupts", "kcore", "keys", "latency_stats")),
    *(f"/proc/{name}" for name in ("sched_debug", "scsi", "timer_list", "timer_stats")),
]
# runc would mask each with a new tmpfs, and every file system costs memory in every cgroup of the host.
_COVERED = [
    "/sys/devices/virtual/block",  # the backing files of the neighbours' loop devices
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
]
_EMPTY = "rw/empty"  # on the scratch disk, outside the upper layer
_READ_ONLY = [f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger")]

# On a read-only mount, so that /proc/1/exe gives no way to write the host's file.
_AGENT = "/dev/.dsec-agent"


def _mount(destination: str, kind: str, options: str, source: str | None = None) -> dict[str, object]:
    return {"destination": destination, "type": kind, "source": source or kind, "options": options.split(",")}


def runtime_config(spec: Spec, hostname: str, cgroup_name: str) -> dict[str, object]:
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "hostname": hostname,
        "process": {
            "args": [_AGENT, "serve", str(AGENT_SOCKET_FD)],
            "cwd": "/",
            "env": ["HOME=/"],  # or runc reads the image's passwd for it
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": files, "hard": files},
                {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
            ],
        },
        "mounts": [
            _mount("/proc", "proc", "nosuid,nodev,noexec"),
            _mount("/dev", "tmpfs", "nosuid,mode=755,size=1m"),
            _mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"),
            # Half the memory, as in a VM: full, it still leaves room for the command that empties it.
            _mount("/dev/shm", "tmpfs", f"nosuid,nodev,mode=1777,size={spec.memory // 2}"),
            _mount("/dev/mqueue", "mqueue", "nosuid,nodev,noexec"),
            _mount("/sys", "sysfs", "nosuid,nodev,noexec,ro"),
            # Runtimes such as Java's read their limits here.
            _mount("/sys/fs/cgroup", "cgroup", "nosuid,nodev,noexec,ro"),
            _mount(_AGENT, "bind", "bind,ro,nosuid,nodev", str(agent.BINARY)),
            *(
                _mount(path, "bind", "bind,ro,nosuid,nodev", _EMPTY)
                for path in _COVERED
                if os.path.isdir(path)
            ),
        ],
        "linux": {
            "namespaces": [
                {"type": kind}
                for kind in ("pid", "network", "ipc", "uts", "mount", *(["cgroup"] * cgroup.is_unified()))
            ],
            "cgroupsPath": f"/{cgroup_name}",
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}],  # runc adds null, zero, tty and their kin
                "memory": {"limit": spec.memory} | ({"swap": spec.memory} if cgroup.limits_swap() else {}),
                "cpu": {"quota": round(spec.cpus * cgroup.CPU_PERIOD), "period": cgroup.CPU_PERIOD},
                "pids": {"limit": spec.pids},
            },
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": "0 2147483647",
            },
            "maskedPaths": _MASKED,
            "readonlyPaths": _READ_ONLY,
            "seccomp": FILTER,
        },
    }
