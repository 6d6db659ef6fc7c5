"""Cuts a file into chunks at boundaries that its content decides, so that data which moves is cut alike.

File systems and memory move data by whole blocks, so only block boundaries are tried: one hash for every
4 KiB instead of a rolling one for every byte.
"""

import errno
import os
from collections.abc import Iterator
from typing import IO

from xxhash import xxh3_64_intdigest

from dsec_fs.store.index import MAX_CHUNK

BLOCK = 4096
MIN_CHUNK = 4 * BLOCK
_ODDS = 12  # of a cut after a block; with MIN_CHUNK that makes 60 KiB on average
_READ = 1 << 20
_ZEROS = bytes(BLOCK)


def cut(file: IO[bytes], size: int) -> Iterator[tuple[int, bytes]]:
    """The offset and bytes of each chunk, in order. What lies between chunks is zeros."""
    start, end, blocks = 0, 0, list[bytes]()
    for offset, block in data_blocks(file, size):
        if blocks and offset > end:
            if offset + BLOCK - start <= MIN_CHUNK:  # too short a hole to be worth an extent
                blocks.append(bytes(offset - end))
            else:
                yield start, b"".join(blocks)
                blocks = []
        if not blocks:
            start = offset
        blocks.append(block)
        end = offset + len(block)
        if end - start >= MAX_CHUNK or (end - start >= MIN_CHUNK and xxh3_64_intdigest(block) % _ODDS == 0):
            yield start, b"".join(blocks)
            blocks = []
    if blocks:
        yield start, b"".join(blocks)


def is_zeros(block: bytes) -> bool:
    return _ZEROS.startswith(block)


def data_blocks(file: IO[bytes], size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while (offset := _next_data(file, offset, size)) < size:
        file.seek(offset)
        wanted = min(_READ, size - offset)
        if len(data := file.read(wanted)) < wanted:
            raise OSError(errno.EIO, "the file shrank while it was being stored")
        for at in range(0, wanted, BLOCK):
            if not is_zeros(block := data[at : at + BLOCK]):
                yield offset + at, block
        offset += wanted


def _next_data(file: IO[bytes], offset: int, size: int) -> int:
    """Steps over a hole of a sparse file without reading it."""
    try:
        found = file.seek(offset, os.SEEK_DATA)
    except (OSError, ValueError) as error:  # a file in memory, or a file system that cannot tell
        return size if getattr(error, "errno", None) == errno.ENXIO else offset
    return max(offset, found - found % BLOCK)
