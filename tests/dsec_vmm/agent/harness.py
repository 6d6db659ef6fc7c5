"""The real agent as PID 1 of its own namespaces, in a root of its own where the host's /usr is read-only."""

import contextlib
import functools
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import trio

from dsec_vmm.agent import Defaults, Guest, Link

_ENTER = """set -e
binary=$1; cd "$2"; shift 2
mount -t tmpfs -o mode=755 root root; cd root
mkdir usr etc proc dev dev/pts root logs; mkdir -m 1777 tmp
mount --bind -o ro /usr usr; mount --bind ../logs logs; mount -t proc proc proc
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
cp -a /bin /sbin /lib /lib64 .; cp -a /etc/alternatives etc; cp -a /dev/null /dev/zero /dev/urandom /dev/tty dev
ln -s pts/ptmx dev/ptmx; ln -s /proc/self/fd dev/fd; ln -s fd/1 dev/stdout
cp "$binary" agent
printf 'root:x:0:0::/root:\\nnobody:x:65534:65534::/nonexistent:\\n' > etc/passwd
printf 'root:x:0:\\nnogroup:x:65534:\\n' > etc/group
ip link set lo up
exec setpriv --bounding-set=-sys_ptrace chroot . /agent "$@"
"""


@contextlib.contextmanager
def start_agent(binary, *, serial=None):
    """Yields the path of its socket. With `serial`, a socket, it runs as in a VM with that as its port."""
    assert Path("/bin").is_symlink(), "the harness needs a host with a merged /usr"
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        logs, address = Path(folder, "logs"), f"{folder}/socket"
        logs.mkdir()
        Path(folder, "root").mkdir()
        listener.bind(address)
        listener.listen()
        fd = (serial or listener).fileno()
        unshare = ["unshare", "--pid", "--mount", "--net", "--fork", "--kill-child"]
        options = "log_path=/logs/report"
        process = subprocess.Popen(
            [*unshare, "sh", "-c", _ENTER, "sh", binary, folder, *([] if serial else ["serve", str(fd)])],
            env={"PATH": os.defpath + ":/usr/sbin", "SERIAL_FD": str(fd)}
            | {"ASAN_OPTIONS": options, "UBSAN_OPTIONS": options},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[fd],
        )
        try:
            yield address
        finally:
            died = process.poll()
            process.kill()
            process.communicate(timeout=30)  # the agent holds the pipe, so this proves that it ended too
            assert not (reports := [report.read_text() for report in logs.iterdir()]), reports[0]
            assert died is None


@contextlib.asynccontextmanager
async def open_guest(dial, defaults=None):
    link = Link(dial)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(link.run)
        yield Guest(link, defaults or Defaults())
        nursery.cancel_scope.cancel()


def dialler(address):
    return functools.partial(trio.open_unix_socket, address)
