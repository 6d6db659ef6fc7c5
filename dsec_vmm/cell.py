"""All that a sandbox owns on this host. Each part derives from its id, so one teardown serves every end."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import trio

from dsec_vmm.linux.cgroup import Cgroup

_TAIL = 64 << 10


@dataclass(frozen=True)
class Cell:
    """Its mounts, loop device and namespaces are held by the processes in its cgroup, and end with them."""

    id: str
    path: Path
    cgroup: Cgroup

    @property
    def scratch(self) -> Path:
        return self.path / "scratch.img"

    @property
    def console(self) -> Path:
        """What the runtime, the VMM and the guest's kernel print."""
        return self.path / "console.log"

    @property
    def run(self) -> Path:
        """The backend's own files, for one life of the sandbox's process."""
        return self.path / "run"

    def read_console(self) -> str:
        return read_tail(self.console)

    async def stop(self) -> None:
        """Ends its processes and keeps its disk."""
        with trio.CancelScope(shield=True):
            await self.cgroup.destroy()
            await trio.to_thread.run_sync(_remove, self.run)

    async def destroy(self) -> None:
        with trio.CancelScope(shield=True):
            await self.cgroup.destroy()
            await trio.to_thread.run_sync(_remove, self.path)


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def open_untrusted(path: Path, flags: int = os.O_RDONLY) -> int:
    """Opens a file in a folder that a VMM may write: it could have left a link or a FIFO there."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def read_tail(path: Path) -> str:
    with contextlib.suppress(OSError), open(open_untrusted(path), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
        return file.read(_TAIL).decode(errors="replace")
    return ""


@contextlib.contextmanager
def by_descriptor(path: Path) -> Iterator[str]:
    """A short name for a path: a socket's address holds only 107 bytes."""
    fd = open_untrusted(path, os.O_PATH)
    try:
        yield f"/proc/thread-self/fd/{fd}"
    finally:
        os.close(fd)


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with by_descriptor(path.parent) as folder:
        listener.bind(f"{folder}/{path.name}")
    listener.listen()
    return listener


async def connect(path: Path) -> trio.SocketStream:
    with by_descriptor(path) as name:
        return await trio.open_unix_socket(name)
