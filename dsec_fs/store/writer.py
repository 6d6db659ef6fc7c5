"""Adds blobs to a store, all or nothing."""

import contextlib
import logging
import os
import secrets
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from dsec.errors import InvalidSpec
from dsec.units import format_size
from dsec_fs.store import keys, pins
from dsec_fs.store.chunking import cut
from dsec_fs.store.errors import Damaged, Missing, StoreError, TooNew
from dsec_fs.store.index import MAX_BLOB, Extent
from dsec_fs.store.manifest import Blob
from dsec_fs.store.origin import Origin
from dsec_fs.store.pack import WRITER_ID_SIZE, pack_id
from dsec_fs.store.packer import Packer
from dsec_fs.store.patching import patch
from dsec_fs.store.reader import read_extents

Progress = Callable[[str, int, int | None], None]
"""Told a stage, and how many bytes are done of how many. If it raises, the work stops and cleans up."""

Source = str | os.PathLike[str] | IO[bytes]
"""A path, or a file that can seek."""

PIN_PREFIX = "writer-"
"""With a writer's id, names its pin. That pin also keeps every pack whose id starts with the writer's."""

_REPORT_BYTES = 4 << 20

log = logging.getLogger(__name__)


class Writer:
    """What it has stored or reused is safe from `gc` until it is closed. For one thread at a time."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._id = secrets.token_bytes(WRITER_ID_SIZE)
        self._pin = PIN_PREFIX + self._id.hex()
        self._held = frozenset[str]()
        self._lease = pins.Lease(self._write_pin, pins.LEASE_SECONDS)
        self._packs = 0
        self._unshared: list[str] = []

    @classmethod
    @contextlib.contextmanager
    def open(cls, origin: Origin) -> Iterator["Writer"]:
        """If the block raises, all that was written since the last `publish` is deleted."""
        writer = cls(origin)
        try:
            with writer._lease.kept():
                yield writer
        except BaseException:
            with contextlib.suppress(StoreError):  # `gc` takes what is left
                origin.delete(reversed(writer._unshared))
            raise
        finally:
            with contextlib.suppress(StoreError):  # it expires
                origin.delete([keys.pin(writer._pin)])

    def put_blob(self, file: Source, parents: Iterable[Blob] = (), progress: Progress | None = None) -> Blob:
        """Stores a file, but for the chunks that `parents` have. A parent that is gone is passed over."""
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as opened:
                return self.put_blob(opened, parents, progress)
        size = file.seek(0, os.SEEK_END)

        def fill(packer: Packer) -> None:
            self._offer(packer, list(dict.fromkeys(parent.digest for parent in parents)))
            reported = -_REPORT_BYTES
            for offset, chunk in cut(file, size):
                if progress and offset - reported >= _REPORT_BYTES:
                    progress("storing", reported := offset, size)
                packer.add(chunk, [(offset, offset + len(chunk))])
            if progress:
                progress("storing", size, size)

        return self._write(size, fill)

    def patch_blob(self, parent: Blob | None, size: int, changes: Iterable[tuple[int, bytes]]) -> Blob:
        """The parent, or zeros, with runs of bytes laid over it at rising offsets. Reads only its index."""
        extents: Iterable[Extent] = ()
        if parent:
            self.hold([parent.digest])
            self._origin.stat(keys.index(parent.digest))
            extents = read_extents(self._origin, parent.digest)
        return self._write(size, lambda packer: patch(packer, extents, size, changes))

    def hold(self, digests: Iterable[str]) -> None:
        """Keeps blobs from `gc`, if they still exist on return."""
        if not (held := self._held.union(digests)) <= self._held:
            self._held = held
            self._lease.renew()

    def publish(self) -> None:
        """Call this just before telling anyone of the blobs: from here on, a failure deletes none."""
        self._lease.check()
        self._unshared.clear()

    def _write(self, size: int, fill: Callable[[Packer], None]) -> Blob:
        if size > MAX_BLOB:
            raise InvalidSpec(f"a blob of {format_size(size)} is past the limit of {format_size(MAX_BLOB)}")
        first_pack = self._packs
        with tempfile.TemporaryFile() as index:
            try:
                with contextlib.closing(Packer(self._origin, self._new_pack)) as packer:
                    fill(packer)
                    digest = packer.finish(size, index)
            except sqlite3.OperationalError as error:
                raise StoreError(f"cannot keep a table of chunks in the temporary folder: {error}") from error
            self.hold([digest])
            if self._packs > first_pack:  # else another writer may have made the very same index
                self._unshared.append(keys.index(digest))
            self._origin.put(keys.index(digest), index)
        return Blob(digest, size)

    def _offer(self, packer: Packer, parents: list[str]) -> None:
        if not parents:
            return
        self.hold(parents)
        damaged = {keys.leaf(listed.key) for listed in self._origin.list(keys.DAMAGED)}
        for parent in parents:
            try:
                extents = read_extents(self._origin, parent)
                packer.reuse(extent for extent in extents if extent.pack.hex() not in damaged)
            except Missing:
                continue
            except (Damaged, TooNew) as error:
                log.warning("sharing no more chunks with an older image: %s", error)

    def _new_pack(self) -> bytes:
        pack = pack_id(self._id, self._packs)
        self._packs += 1
        self._unshared.append(keys.pack(pack))
        return pack

    def _write_pin(self) -> None:
        pins.write_pin(self._origin, self._pin, self._held, pins.LEASE_SECONDS)
