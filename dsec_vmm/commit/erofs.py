"""Writes an uncompressed EROFS in one pass: the superblock, files as they arrive, directories, then inodes.

The host's kernel will mount the result, so every size and address in it is worked out here. A guest supplies
only names, attributes and contents. Each file starts on a block, so that like files give like chunks.
"""

import itertools
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import msgspec

from dsec_vmm.commit.stream import BLOCK, Allowance, CommitFailed, Entry

_SUPERBLOCK = struct.Struct("<1024xI8xBxHQ12xII4x32xI")
_INODE = struct.Struct("<HHH2xQIIIIqII16x")
_NAME = struct.Struct("<QHBx")
_ATTRIBUTE = struct.Struct("<BBH")
_ADDRESS = struct.Struct("<I")

_MAGIC = 0xE0F5E1E2
_BLOCK_BITS = 12
_MAX_CHUNK_BITS = 30
_HAS_CHUNKED_FILES = 4
_EXTENDED = 1
_PLAIN, _INLINE, _CHUNKED = 0, 2, 4
_HOLE = 0xFFFFFFFF
_SLOT = 32
"""An inode's number is its offset in the table, in slots."""
_ATTRIBUTES_HEADER = bytes(12)
_NONE: Mapping[bytes, bytes] = {}

_PREFIXES = {b"user.": 1, b"trusted.": 4, b"security.": 6}
_WHOLE_NAMES = {b"system.posix_acl_access": 2, b"system.posix_acl_default": 3}
_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}


class Inode(msgspec.Struct, eq=False):
    entry: Entry
    """Without its attributes and its runs, which take less room in the fields below."""
    attributes: bytes = b""
    children: "dict[bytes, Inode] | None" = None
    names: int = 0
    size: int = 0
    layout: int = _PLAIN
    place: int = 0
    """The first block, the size of a chunk or the number of a device."""
    tail: bytes = b""
    """What follows the attributes: short contents, or the address of each chunk."""
    blocks: range = range(0)
    number: int = 0


def pack_attributes(attributes: Mapping[bytes, bytes]) -> bytes:
    """Those in a namespace that EROFS lacks are left out."""
    packed = bytearray()
    for name, value in sorted(attributes.items()):
        space, dot, rest = name.partition(b".")
        if name in _WHOLE_NAMES:
            packed += _ATTRIBUTE.pack(0, _WHOLE_NAMES[name], len(value)) + value
        elif rest and space + dot in _PREFIXES:
            packed += _ATTRIBUTE.pack(len(rest), _PREFIXES[space + dot], len(value)) + rest + value
        packed += bytes(-len(packed) % 4)
    return bytes(packed)


class Erofs:
    def __init__(self, file: IO[bytes], allowance: Allowance) -> None:
        self._file, self._allowance = file, allowance
        self._blocks = 1

    def add(self, entry: Entry, contents: Iterable[tuple[int, memoryview]]) -> Inode:
        """An inode that has no name yet."""
        bare = msgspec.structs.replace(entry, attributes=_NONE, runs=())
        inode = Inode(bare, pack_attributes(entry.attributes), size=entry.size, place=entry.device)
        if stat.S_ISDIR(entry.mode):
            inode.children = {}
        elif stat.S_ISLNK(entry.mode):
            self._reserve(inode)
            self._fill(inode, entry.target)
        elif sum(map(len, entry.runs)) < entry.size:
            self._add_sparse(inode, entry.runs, contents)
        elif entry.size:
            inode.blocks = self._allocate(entry.size)
            inode.place = inode.blocks.start
            for offset, piece in contents:
                self._write(inode.place * BLOCK + offset, piece)
        return inode

    def erase(self, inode: Inode) -> None:
        """For one that never got a name: a deleted secret must not stay in the blob."""
        for block in inode.blocks:
            self._write(block * BLOCK, bytes(BLOCK))

    def finish(self, top: Inode) -> None:
        parents = dict(with_parents(top))
        end = _SLOT  # programs take the number 0 for a deleted file
        for inode, parent in parents.items():
            if inode.children is not None:
                inode.size = len(_listing(inode, parent))
                self._reserve(inode)
            length = _head_size(inode) + (inode.size if inode.layout == _INLINE else len(inode.tail))
            if end % BLOCK + length > BLOCK:  # inline contents may not cross into the next block
                end += -end % BLOCK
            inode.number = end // _SLOT
            end += length + -length % _SLOT
        table = self._allocate(end).start
        for inode, parent in parents.items():
            if inode.children is not None:
                self._fill(inode, _listing(inode, parent))
        for inode in parents:
            self._write(table * BLOCK + inode.number * _SLOT, _encode(inode))
        fields = top.number, len(parents), self._blocks, table, _HAS_CHUNKED_FILES
        self._write(0, _SUPERBLOCK.pack(_MAGIC, _BLOCK_BITS, *fields))
        self._file.truncate(self._blocks * BLOCK)
        self._file.flush()

    def _add_sparse(
        self, inode: Inode, runs: Sequence[range], contents: Iterable[tuple[int, memoryview]]
    ) -> None:
        """A hole is a whole chunk. Small chunks need a long table, and large ones are padded with zeros."""

        def cost(bits: int) -> int:
            return (sum(map(len, _chunks(runs, bits))) << bits) + (inode.size >> bits) * _ADDRESS.size

        bits = min(range(_BLOCK_BITS, _MAX_CHUNK_BITS + 1), key=cost)
        count, first = -(-inode.size >> bits), self._blocks
        self._allowance.spend(metadata=count * _ADDRESS.size)
        table = bytearray(_ADDRESS.pack(_HOLE) * count)
        for chunk in itertools.chain.from_iterable(_chunks(runs, bits)):
            blocks = self._allocate(min(1 << bits, inode.size - (chunk << bits)))
            _ADDRESS.pack_into(table, chunk * _ADDRESS.size, blocks.start)
        for offset, piece in contents:  # the chunks of a run lie side by side
            (block,) = _ADDRESS.unpack_from(table, (offset >> bits) * _ADDRESS.size)
            self._write(block * BLOCK + offset % (1 << bits), piece)
        inode.layout, inode.place, inode.tail = _CHUNKED, bits - _BLOCK_BITS, bytes(table)
        inode.blocks = range(first, self._blocks)

    def _reserve(self, inode: Inode) -> None:
        if _head_size(inode) + inode.size <= BLOCK:
            inode.layout = _INLINE
        else:
            inode.blocks = self._allocate(inode.size)
            inode.place = inode.blocks.start

    def _fill(self, inode: Inode, contents: bytes) -> None:
        if inode.layout == _INLINE:
            inode.tail = contents
        else:
            self._write(inode.place * BLOCK, contents)

    def _allocate(self, size: int) -> range:
        blocks = range(self._blocks, self._blocks + -(-size // BLOCK))
        self._allowance.check_size(blocks.stop * BLOCK)
        if blocks.stop >= _HOLE:
            raise CommitFailed("a layer holds less than 16 TiB")
        self._blocks = blocks.stop
        return blocks

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(offset)
        self._file.write(data)


def _chunks(runs: Sequence[range], bits: int) -> Iterator[range]:
    """The numbers of the chunks that hold data, each once."""
    end = 0
    for run in runs:
        start, end = max(end, run.start >> bits), -(-run.stop >> bits)
        yield range(start, end)


def with_parents(top: Inode) -> Iterator[tuple[Inode, Inode]]:
    """The top first, and the inodes of a directory together, since they are read together."""
    yield top, top
    unvisited = [top]
    while unvisited:
        directory = unvisited.pop()
        for child in (directory.children or {}).values():
            yield child, directory
            if child.children:
                unvisited.append(child)


def _listing(directory: Inode, parent: Inode) -> bytes:
    """Sorted, for the kernel's binary search. Each block has its entries and then their names."""
    children = {b".": directory, b"..": parent, **(directory.children or {})}
    groups: list[list[bytes]] = []
    used = BLOCK
    for name in sorted(children):
        if used + _NAME.size + len(name) > BLOCK:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += _NAME.size + len(name)
    listing = bytearray()
    for names in groups:
        listing += bytes(-len(listing) % BLOCK)
        offset = len(names) * _NAME.size
        for name in names:
            child = children[name]
            listing += _NAME.pack(child.number, offset, _TYPES[stat.S_IFMT(child.entry.mode)])
            offset += len(name)
        listing += b"".join(names)
    return bytes(listing)


def _head_size(inode: Inode) -> int:
    return _INODE.size + (len(_ATTRIBUTES_HEADER) + len(inode.attributes) if inode.attributes else 0)


def _encode(inode: Inode) -> bytes:
    entry, names = inode.entry, inode.names
    if inode.children is not None:
        names = 2 + sum(child.children is not None for child in inode.children.values())
    head = _INODE.pack(
        *(inode.layout << 1 | _EXTENDED, len(inode.attributes) // 4 + 1 if inode.attributes else 0),
        *(entry.mode, inode.size, inode.place, inode.number, entry.uid, entry.gid),
        *(entry.seconds, entry.nanoseconds, names),
    )
    return head + (_ATTRIBUTES_HEADER + inode.attributes if inode.attributes else b"") + inode.tail
