"""A trajectory's files on its node.

A write is in the kernel before the call returns, so it survives `kill -9`. One that fails leaves no trace.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import blake3

from dsec.errors import NoCapacity
from dsec.wire.log import Span


class Disk:
    """Keeps some room back. What is `owed` may use it, and then nothing new begins until it is back."""

    def __init__(self, folder: Path, reserve: int) -> None:
        self.folder = folder
        self._path, self._size = folder / "reserve", reserve
        self._held = False
        self._lock = threading.Lock()

    def check(self) -> None:
        with self._lock:
            if self._held or not self._size:
                return
            try:
                with open(self._path, "ab") as file:
                    os.posix_fallocate(file.fileno(), 0, self._size)
            except OSError as error:
                self._path.unlink(missing_ok=True)
                raise self._full(error) from None
            self._held = True

    def write(self, write: Callable[[], None], *, owed: bool) -> None:
        if not owed:
            self.check()
        try:
            try:
                write()
            except OSError:
                if not owed:
                    raise
                with self._lock:
                    self._held = False
                    self._path.unlink(missing_ok=True)
                write()
        except OSError as error:
            raise self._full(error) from None

    def _full(self, error: OSError) -> NoCapacity:
        return NoCapacity(f"the node cannot write to its trajectory logs in {self.folder}: {error.strerror}")


class Journal:
    def __init__(self, disk: Disk, id: str) -> None:
        self.path = disk.folder / f"{id}.log"
        self._parts = disk.folder / f"{id}.parts"
        self._disk = disk
        disk.write(self._open, owed=True)
        self.size = os.fstat(self._fd).st_size

    def _open(self) -> None:
        self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)

    def append(self, data: bytes, *, owed: bool) -> Span:
        def write() -> None:
            try:
                done = 0
                while done < len(data):
                    done += os.pwrite(self._fd, data[done:], self.size + done)
            except OSError:
                self.cut(self.size)
                raise

        self._disk.write(write, owed=owed)
        self.size += len(data)
        return Span(self.size - len(data), self.size)

    def cut(self, size: int) -> None:
        os.ftruncate(self._fd, size)
        self.size = size

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._fd, max(min(end, self.size) - start, 0), start)

    def sync(self) -> None:
        os.fdatasync(self._fd)

    def add_part(self, data: bytes, owed: bool) -> str:
        name, draft = blake3.blake3(data).hexdigest(), self._parts / f".{os.urandom(8).hex()}"

        def write() -> None:
            try:
                self._parts.mkdir(exist_ok=True)
                draft.write_bytes(data)
                draft.replace(self._parts / name)
            finally:
                draft.unlink(missing_ok=True)

        self._disk.write(write, owed=owed)
        return name

    def parts(self) -> list[Path]:
        """Those that have yet to go to the store."""
        return list(self._parts.glob("[!.]*"))

    def part(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._parts / name).read_bytes()
        return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self._parts, ignore_errors=True)
        self.path.unlink(missing_ok=True)
