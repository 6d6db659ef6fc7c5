"""A pyfuse3 server that does no work: one file of zeros, with the kernel tuned as for dsec's mount."""

import os
import stat
import sys
from typing import Any

import pyfuse3
import trio

from dsec_fs.mount import kernel

_ZEROS = memoryview(bytes(4 << 20))


class Idle(pyfuse3.Operations):
    def __init__(self, size: int) -> None:
        self._size = size

    async def getattr(self, inode: int, ctx: pyfuse3.RequestContext) -> pyfuse3.EntryAttributes:
        entry = pyfuse3.EntryAttributes()
        entry.st_ino, entry.st_size = inode, self._size
        entry.st_mode = 0o500 | (stat.S_IFDIR if inode == pyfuse3.ROOT_INODE else stat.S_IFREG)
        return entry

    async def lookup(
        self, parent_inode: int, name: bytes, ctx: pyfuse3.RequestContext
    ) -> pyfuse3.EntryAttributes:
        return await self.getattr(pyfuse3.ROOT_INODE + 1, ctx)

    async def open(self, inode: int, flags: int, ctx: pyfuse3.RequestContext) -> pyfuse3.FileInfo:
        return pyfuse3.FileInfo(fh=inode, keep_cache=True)

    async def read(self, fh: int, off: int, size: int) -> Any:
        return _ZEROS[: min(size, self._size - off)]


def _announce(mountpoint: str) -> None:
    device = os.stat(mountpoint).st_dev
    kernel.tune(f"{os.major(device)}:{os.minor(device)}")
    print("ready", flush=True)


async def _serve(mountpoint: str, size: int) -> None:
    pyfuse3.init(Idle(size), mountpoint, {"ro"})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pyfuse3.main)
        await trio.to_thread.run_sync(_announce, mountpoint)


if __name__ == "__main__":
    trio.run(_serve, sys.argv[1], int(sys.argv[2]))
