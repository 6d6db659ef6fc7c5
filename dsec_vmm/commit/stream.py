"""Reads the stream of native/agent/layer.h. A guest wrote it, so nothing leaves here unchecked or unbounded."""

import stat
import struct
from collections.abc import Callable, Iterator, Mapping

import msgspec

from dsec.commandline import printable
from dsec.errors import Error
from dsec.units import format_size

MAGIC = b"dsec-up\1"
ENTRY = struct.Struct("<QQq8I")
ATTRIBUTE = struct.Struct("<II")
RUN = struct.Struct("<QQ")
BLOCK = 4096

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 4096
MAX_METADATA = 256 << 20
"""Of all that is not the contents of a file. The host holds it in memory."""
_MAX_RUNS = 1 << 20
_MAX_ATTRIBUTE_BYTES = 60 << 10  # of one file; ext4 keeps 4 KiB
_MAX_FILE = 16 << 40  # as in ext4
_MAX_NAME = 255
_KINDS = {stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK}


class CommitFailed(Error):
    """The changes could not be made into a layer. The store is as it was, and the sandbox unharmed."""


class Entry(msgspec.Struct, frozen=True, gc=False):
    name: bytes
    mode: int
    uid: int = 0
    gid: int = 0
    seconds: int = 0
    nanoseconds: int = 0
    size: int = 0
    device: int = 0
    link: int = 0
    """The same for all the names of a file that has several, and else 0. Only the first describes the file."""
    attributes: Mapping[bytes, bytes] = {}
    target: bytes = b""
    runs: tuple[range, ...] = ()
    """The bytes of a file that are not holes. Each starts on a block."""


class Allowance:
    """What is left for one commit, however many streams it reads."""

    def __init__(self, contents: int) -> None:
        self._contents = contents
        self._entries = self._metadata = self._read = 0

    def spend(self, *, entries: int = 0, metadata: int = 0, contents: int = 0) -> None:
        self._entries += entries
        self._metadata += metadata
        self._read += contents
        if self._entries > MAX_ENTRIES:
            raise CommitFailed(f"a layer has at most {MAX_ENTRIES:,} names")
        if self._metadata > MAX_METADATA:
            raise CommitFailed(f"a layer has at most {format_size(MAX_METADATA)} of paths and attributes")
        self.check_size(self._read)

    def check_size(self, size: int) -> None:
        if size > self._contents:
            raise CommitFailed(f"the layer would pass {format_size(self._contents)}, the sandbox's own limit")


class Stream:
    def __init__(self, receive: Callable[[], bytes], allowance: Allowance) -> None:
        """`receive` blocks, and gives nothing at the end."""
        self._receive, self._allowance = receive, allowance
        self._buffer = memoryview(b"")
        self._linked: set[int] = set()

    def entries(self) -> Iterator[Entry | None]:
        """The top directory first, and None at the end of each. Use up `contents` before taking the next."""
        magic = self._take(len(MAGIC))
        if magic[:-1] == MAGIC[:-1] and magic > MAGIC:
            raise CommitFailed(f"the sandbox's agent sends layers of version {magic[-1]}; upgrade dsec")
        _require(magic == MAGIC, "beginning")
        top = self._entry()
        _require(top is not None and stat.S_ISDIR(top.mode), "top directory")
        yield top
        depth = 0
        while depth >= 0:
            if (entry := self._entry()) is None:
                depth -= 1
            else:
                name = entry.name
                _require(name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name, "name")
                if (depth := depth + stat.S_ISDIR(entry.mode)) > MAX_DEPTH:
                    raise CommitFailed(f"a layer is at most {MAX_DEPTH:,} directories deep")
            yield entry
        _require(not self._buffer and not self._receive(), "end")

    def contents(self, entry: Entry) -> Iterator[tuple[int, memoryview]]:
        """The offset in the file, and the bytes, of each piece of its runs."""
        for run in entry.runs:
            offset = run.start
            while offset < run.stop:
                yield offset, (piece := self._take_some(run.stop - offset))
                offset += len(piece)

    def _entry(self) -> Entry | None:
        fields = ENTRY.unpack(self._take(ENTRY.size))
        size, link, seconds, nanoseconds, mode, uid, gid, device, runs, attributes, name_size = fields
        _require(name_size <= _MAX_NAME, "name")
        name = self._take(name_size)
        if not mode and name:
            raise CommitFailed(f"its files could not be read: {printable(name.decode(errors='replace'))}")
        if not mode:
            return None
        self._allowance.spend(entries=1)
        _require(mode < 1 << 16 and stat.S_IFMT(mode) in _KINDS, "mode")
        _require(not (link and stat.S_ISDIR(mode)), "hard link")
        if link in self._linked:
            return Entry(name, mode, link=link)
        if link:
            self._linked.add(link)
        _require(nanoseconds < 10**9, "time")
        _require(
            size <= (_MAX_FILE if stat.S_ISREG(mode) else BLOCK - 1 if stat.S_ISLNK(mode) else 0), "size"
        )
        device = device if stat.S_ISCHR(mode) or stat.S_ISBLK(mode) else 0
        return Entry(
            *(name, mode, uid, gid, seconds, nanoseconds, size, device, link),
            attributes=self._attributes(attributes),
            target=self._target(size) if stat.S_ISLNK(mode) else b"",
            runs=self._runs(runs, size if stat.S_ISREG(mode) else 0),
        )

    def _attributes(self, count: int) -> dict[bytes, bytes]:
        attributes, total = {}, 0
        for _ in range(count):
            name_size, value_size = ATTRIBUTE.unpack(self._take(ATTRIBUTE.size))
            total += ATTRIBUTE.size + name_size + value_size
            _require(name_size <= _MAX_NAME and total <= _MAX_ATTRIBUTE_BYTES, "attribute")
            name = self._take(name_size)
            _require(b"\0" not in name, "attribute")
            attributes[name] = self._take(value_size)
        return attributes

    def _target(self, size: int) -> bytes:
        target = self._take(size)
        _require(size > 0 and b"\0" not in target, "symlink")
        return target

    def _runs(self, count: int, size: int) -> tuple[range, ...]:
        if count > _MAX_RUNS:
            raise CommitFailed(f"a file in a layer has at most {_MAX_RUNS:,} holes")
        runs, end = [], 0
        for first, blocks in RUN.iter_unpack(self._take(count * RUN.size)):
            _require(blocks > 0 and first >= end and (first + blocks - 1) * BLOCK < size, "run of blocks")
            end = first + blocks
            runs.append(range(first * BLOCK, min(end * BLOCK, size)))
        self._allowance.spend(contents=sum(map(len, runs)))
        return tuple(runs)

    def _take(self, size: int) -> bytes:
        self._allowance.spend(metadata=size)
        taken = bytearray()
        while len(taken) < size:
            taken += self._take_some(size - len(taken))
        return bytes(taken)

    def _take_some(self, most: int) -> memoryview:
        if not self._buffer:
            self._buffer = memoryview(self._receive())
        if not self._buffer:
            raise CommitFailed("the reader of its files stopped before their end")
        piece, self._buffer = self._buffer[:most], self._buffer[most:]
        return piece


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise CommitFailed(f"the sandbox described its files with a malformed {what}")
