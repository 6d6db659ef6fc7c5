"""Reads through the mount, from a store on the local disk.

Cached reads: dsec/base is wholly in the block cache. Before each round the kernel's page cache is dropped, both
of the blob and of the block cache's own files. The baseline is a pyfuse3 server that returns zeros, with the
same kernel settings. Random reads are of 4 KiB, one at a time, with the kernel's read-ahead off.

Ten times the size: synthetic blobs of 500 MiB and 5,000 MiB, in which every chunk differs. The first read is
the lookup, the open and 4 KiB from the middle, on a new mount with an empty cache. Private memory is the
highest RssAnon of the mount while the whole of the larger blob is read.
"""

import contextlib
import io
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec.home import Home
from dsec_fs.store import Blob, Store
from scripts.bench import Figure
from scripts.mounts import drop_pages, mounted, read_through
from scripts.scratch import scratch_home

_RANDOM_READS = 4000
_SMALL = 500 << 20


def measure() -> Iterator[Figure]:
    yield from _cached_reads()
    yield from _ten_times()


@contextlib.contextmanager
def _idle_file(home: Home, size: int) -> Iterator[Path]:
    folder = home.private("idle")
    command = [sys.executable, "-m", "scripts.bench._idle_fs", str(folder), str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            server.stdout.readline()
            yield folder / "file"
        finally:
            subprocess.run(["umount", folder], check=True)


def _read_at_random(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for block in random.sample(range(path.stat().st_size // 4096), _RANDOM_READS):
            os.pread(file.fileno(), 4096, block * 4096)


def _cached_reads() -> Iterator[Figure]:
    with scratch_home(prebuilt=True) as home, mounted(home) as mount:
        (blob,) = Store(home.path / "store").resolve("dsec/base").layers
        read_through(mount.blob(blob))

        def seconds(read: Callable[[Path], object], path: Path) -> float:
            drop_pages(path, *home.path.glob("cache/*/*/*.frames"))
            start = time.perf_counter()
            read(path)
            return time.perf_counter() - start

        with _idle_file(home, blob.size) as idle:
            for what, read, amount, unit, share in (
                ("sequential", read_through, blob.size / 1e6, "MB/s", 0.2),
                ("random 4 KiB", _read_at_random, _RANDOM_READS, "a second", 0.3),
            ):
                rounds = [[seconds(read, path) for path in (mount.blob(blob), idle)] for _ in range(5)]
                ours, theirs = (amount / statistics.median(times) for times in zip(*rounds, strict=True))
                yield Figure(
                    f"Cached reads, {what}, against a pyfuse3 server that does no work",
                    f"{ours:,.0f} {unit}",
                    f"{theirs:,.0f} {unit}",
                    f"{ours / theirs:.0%}",
                    f"at least {share:.0%}",
                    ours / theirs >= share,
                )


class _Numbered(io.BytesIO):
    """A file whose every block holds its own number, and which takes no room."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._at = size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = self._size if whence == os.SEEK_END else offset
        return self._at

    def read(self, size: int | None = None) -> bytes:
        assert size
        return b"".join(b"%15d\n" % at * 256 for at in range(self._at, self._at + size, 4096))


def _first_read(store: Store, blob: Blob) -> float:
    with scratch_home() as home, mounted(home, "--store", store.url) as mount:
        start = time.perf_counter()
        with open(mount.blob(blob), "rb", buffering=0) as file:
            os.pread(file.fileno(), 4096, blob.size // 2)
            return time.perf_counter() - start


def _ten_times() -> Iterator[Figure]:
    with scratch_home() as home:
        store = Store(home.path / "store")
        small, large = (store.put_blob(_Numbered(size)) for size in (_SMALL, 10 * _SMALL))
        rounds = [[_first_read(store, blob) for blob in (large, small)] for _ in range(11)]
        late, early = map(statistics.median, zip(*rounds, strict=True))
        yield Figure(
            "First read of an image ten times the size",
            f"{late * 1000:.1f} ms",
            f"{early * 1000:.1f} ms",
            f"{late / early:.2f}×",
            "at most 1.3×",
            late / early <= 1.3,
        )

        peak = 0
        with mounted(home) as mount, open(mount.blob(large), "rb", buffering=0) as file:
            while file.read(16 << 20):
                status = Path(f"/proc/{mount.pid}/status").read_text()
                peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024)
        what = "Private memory of the mount while all of that image is read"
        yield Figure(what, f"{peak / 1e6:.0f} MB", "", "", "under 150 MB", peak < 150e6)
