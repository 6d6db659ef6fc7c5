"""Reads blobs straight from an origin, checked and uncached. The mount has its own, faster way."""

import itertools
from collections.abc import Iterator

from dsec_fs.store import index, keys
from dsec_fs.store.index import Extent, Head
from dsec_fs.store.origin import Origin
from dsec_fs.store.pack import decode_frame

_FIRST_READ = 32 << 10  # holds the head of a blob of up to 24 GiB
_PAGES_AT_ONCE = 64


def read_head(origin: Origin, digest: str) -> Head:
    start = origin.get(keys.index(digest), 0, _FIRST_READ)
    if (more := index.head_size(digest, start) - len(start)) > 0:
        start += origin.get(keys.index(digest), len(start), more)
    return index.parse_head(digest, start)


def read_extents(origin: Origin, digest: str) -> Iterator[Extent]:
    head = read_head(origin, digest)
    for first in range(0, head.pages, _PAGES_AT_ONCE):
        data = memoryview(origin.get(keys.index(digest), *head.page_range(first, _PAGES_AT_ONCE)))
        for page in range(first, min(first + _PAGES_AT_ONCE, head.pages)):
            yield from head.parse_page(page, data[(page - first) * index.PAGE_SIZE :][: index.PAGE_SIZE])


def read_data(origin: Origin, digest: str) -> Iterator[tuple[int, bytes]]:
    """The offset and bytes of all but the holes of a blob, in order."""
    for pack, neighbours in itertools.groupby(read_extents(origin, digest), lambda extent: extent.pack):
        extents = list(neighbours)
        start = min(extent.frame_offset for extent in extents)
        end = max(extent.frame_offset + extent.frame_size for extent in extents)
        frames = memoryview(origin.get(keys.pack(pack), start, end - start))
        for extent in extents:
            chunk = decode_frame(extent, frames[extent.frame_offset - start :][: extent.frame_size])
            yield extent.offset, chunk[extent.skip : extent.skip + extent.length]
