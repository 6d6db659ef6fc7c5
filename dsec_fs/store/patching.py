"""Lays changed blocks over a parent's index, at a cost that grows with the changes and not with the data."""

import bisect
from collections.abc import Iterable, Iterator

from dsec.errors import InvalidSpec
from dsec_fs.store.chunking import BLOCK, is_zeros
from dsec_fs.store.index import Extent
from dsec_fs.store.packer import Packer

_CHUNK = 16 * BLOCK


def patch(packer: Packer, parent: Iterable[Extent], size: int, changes: Iterable[tuple[int, bytes]]) -> None:
    changed: list[tuple[int, int]] = []
    # Scattered blocks share a chunk: alone they would compress badly, and each cost a request.
    chunk, runs = bytearray(), list[tuple[int, int]]()
    for offset, data in changes:
        end = offset + len(data)
        if offset < (changed[-1][1] if changed else 0) or end > size:
            raise InvalidSpec(f"the change at byte {offset} is out of order, or past the end of the blob")
        if data:
            _extend(changed, offset, end)
        for at in range(0, len(data), BLOCK):
            if not is_zeros(block := data[at : at + BLOCK]):
                _extend(runs, offset + at, offset + at + len(block))
                chunk += block
                if len(chunk) >= _CHUNK:
                    packer.add(bytes(chunk), runs)
                    chunk, runs = bytearray(), []
    if chunk:
        packer.add(bytes(chunk), runs)
    changed.append((size, 1 << 64))  # cuts a longer parent short
    packer.keep(piece for extent in parent for piece in _outside(extent, changed))


def _extend(ranges: list[tuple[int, int]], start: int, end: int) -> None:
    ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, end))


def _outside(extent: Extent, ranges: list[tuple[int, int]]) -> Iterator[Extent]:
    """The parts of an extent that lie in none of the sorted ranges, of which the last has no end."""
    at, end = extent.offset, extent.offset + extent.length
    number = bisect.bisect_right(ranges, at, key=lambda each: each[1])
    while at < end:
        start, stop = ranges[number]
        if start > at:
            yield Extent(at, min(start, end) - at, extent.skip + at - extent.offset, *extent[3:])
        at, number = stop, number + 1
