"""Blobs to read, and ways to read them."""

import io
import mmap
import os
import random
import subprocess
import time

from dsec_fs.store import Manifest
from scripts.mounts import DSEC_FS

MiB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put(store, data, name=None):
    blob = store.put_blob(io.BytesIO(data))
    if name:
        store.tag(name, Manifest(layers=(blob,)))
    return blob


def read_direct(path, offset, length):
    """Past the page cache, as a loop device reads."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        with mmap.mmap(-1, length) as buffer:
            return buffer[: os.preadv(descriptor, [buffer], offset)]
    finally:
        os.close(descriptor)


def dsec_fs(*arguments, **options):
    return subprocess.run([DSEC_FS, *map(str, arguments)], capture_output=True, text=True, **options)  # noqa: PLW1510


def eventually(condition, seconds=30):
    """For what another process does in the background, and tells no one."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
