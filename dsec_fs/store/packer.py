"""Turns chunks into packs and an index. Its tables are in a temporary file, so memory stays flat."""

import collections
import os
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from blake3 import blake3

from dsec.errors import InvalidSpec
from dsec_fs.store import keys
from dsec_fs.store.index import MAX_EXTENTS, Extent, write_index
from dsec_fs.store.origin import Origin
from dsec_fs.store.pack import build_pack

_PLAIN_BYTES_A_PACK = 8 << 20
_WORKERS = min(8, len(os.sched_getaffinity(0)) + 1)

_Place = tuple[bytes, bytes, int, int]  # chunk, pack, frame offset, frame size


class Packer:
    """Builds one blob. Must be closed."""

    def __init__(self, origin: Origin, new_pack: Callable[[], bytes]) -> None:
        self._origin, self._new_pack = origin, new_pack
        self._tables = sqlite3.connect("")
        self._tables.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE chunks (chunk BLOB PRIMARY KEY, pack, frame_offset, frame_size) WITHOUT ROWID;
            CREATE TABLE extents (offset INTEGER PRIMARY KEY, length, skip, chunk, chunk_size);
        """)
        self._pool = ThreadPoolExecutor(_WORKERS, "packer")
        self._uploads = collections.deque[Future[list[_Place]]]()
        self._batch: dict[bytes, bytes] = {}
        self._batch_size = 0
        self._count = 0

    def reuse(self, extents: Iterable[Extent]) -> None:
        """Offers stored chunks. Of two copies of one, the first that was offered is used."""
        places = ((each.chunk, each.pack, each.frame_offset, each.frame_size) for each in extents)
        self._tables.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?)", places)

    def keep(self, extents: Iterable[Extent]) -> None:
        """Makes extents of another blob part of this one."""
        for extent in extents:
            self._tables.execute(
                "INSERT OR IGNORE INTO chunks VALUES (?, ?, ?, ?)", (extent.chunk, *extent[5:])
            )
            self._add_extent(*extent[:5])

    def add(self, data: bytes, runs: Iterable[tuple[int, int]]) -> None:
        """Adds a chunk, whose bytes fill these ranges of the blob one after another."""
        chunk, skip = blake3(data).digest(), 0
        for start, end in runs:
            self._add_extent(start, end - start, skip, chunk, len(data))
            skip += end - start
        if self._tables.execute("INSERT OR IGNORE INTO chunks (chunk) VALUES (?)", (chunk,)).rowcount:
            self._batch[chunk] = data
            self._batch_size += len(data)
            if self._batch_size >= _PLAIN_BYTES_A_PACK:
                self._flush(leave=_WORKERS)

    def finish(self, size: int, index: IO[bytes]) -> str:
        """Waits until the packs are durable, writes the index into a file, and returns the digest."""
        self._flush(leave=0)
        rows = self._tables.execute("""
            SELECT offset, length, skip, chunk, chunk_size, pack, frame_offset, frame_size
            FROM extents CROSS JOIN chunks USING (chunk) ORDER BY offset
        """)
        return write_index(index, size, self._count, map(Extent._make, rows))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._tables.close()

    def _add_extent(self, *fields: int | bytes) -> None:
        self._count += 1
        if self._count > MAX_EXTENTS:
            raise InvalidSpec(f"the blob has more than the limit of {MAX_EXTENTS} extents")
        self._tables.execute("INSERT INTO extents VALUES (?, ?, ?, ?, ?)", fields)

    def _flush(self, leave: int) -> None:
        if self._batch:
            self._uploads.append(self._pool.submit(self._upload, self._new_pack(), self._batch))
            self._batch, self._batch_size = {}, 0
        while len(self._uploads) > leave:
            self._tables.executemany(
                "REPLACE INTO chunks VALUES (?, ?, ?, ?)", self._uploads.popleft().result()
            )

    def _upload(self, pack: bytes, chunks: dict[bytes, bytes]) -> list[_Place]:
        data, places = build_pack(chunks.values())
        self._origin.put(keys.pack(pack), data)
        return [(chunk, pack, *place) for chunk, place in zip(chunks, places, strict=True)]
