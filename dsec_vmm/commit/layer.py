"""One layer from the streams of one or more, topmost first, by the rules of overlayfs."""

import stat
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO

import msgspec

from dsec_fs.images.outline import Outline
from dsec_vmm.commit.erofs import Erofs, Inode, pack_attributes, with_parents
from dsec_vmm.commit.stream import Allowance, Entry, Stream

MARKS = b"trusted.overlay."
_OPAQUE = b"trusted.overlay.opaque"
_MAY_HOLD_WHITEOUTS = b"trusted.overlay.origin"
"""Without it, a directory that no lower layer has would list its whiteouts as files."""

# Overlay's would let a layer point into others, and a label is the affair of the host that gave it.
_LEFT_OUT = (MARKS, b"security.selinux")
_LARGEST_CUT = 16 << 20  # such a file is held in memory


class Layer:
    def __init__(self, file: IO[bytes], most: int) -> None:
        """The file is never longer than `most` bytes."""
        self._allowance = Allowance(most)
        self._erofs = Erofs(file, self._allowance)
        self._top: Inode | None = None
        self._opaque: set[Inode] = set()
        self._marks = MARKS

    def add_below(
        self,
        receive: Callable[[], bytes],
        left_out: Collection[Sequence[bytes]] = (),
        marks: bytes = MARKS,
        cuts: Mapping[tuple[bytes, ...], bytes] = {},
    ) -> None:
        """Reads a stream, and keeps what shows through the earlier ones. A path is a tuple of names.

        `marks` is how the names of overlayfs's own attributes begin in the stream. `cuts` gives bytes to take out
        of some files.
        """
        self._marks = marks
        stream = Stream(receive, self._allowance)
        entries = stream.entries()
        top = next(entries)
        assert top is not None
        self._top = self._top or self._add(top, stream)
        linked: dict[int, Inode] = {}
        # The directories that the stream is in. None is one that is hidden.
        within: list[Inode | None] = [self._top]
        path: list[bytes] = []
        longest = max(map(len, [*left_out, *cuts]), default=0)
        for entry in entries:
            if entry is None:
                del within[-1], path[-1:]
                continue
            names = (*path, entry.name) if len(path) < longest else ()
            directory = None if names in left_out else within[-1]
            inode = self._place(entry, directory, stream, linked, cuts.get(names, b""))
            if stat.S_ISDIR(entry.mode):
                within.append(inode)
                path.append(entry.name)
        for inode in linked.values():
            if not inode.names:
                self._erofs.erase(inode)

    def _place(
        self, entry: Entry, directory: Inode | None, stream: Stream, linked: dict[int, Inode], cut: bytes
    ) -> Inode | None:
        """Returns the inode that the entries of a directory go into."""
        if entry.link and entry.link not in linked:  # even if this name is hidden, the next may show
            linked[entry.link] = self._add(entry, stream, cut)
        siblings = directory.children if directory else None
        above = siblings.get(entry.name) if siblings else None
        if siblings is not None and above is None:
            inode = siblings[entry.name] = linked.get(entry.link) or self._add(entry, stream, cut)
            inode.names += 1
        else:
            if not entry.link:
                for _ in stream.contents(entry):
                    pass
            if above is None or above.children is None or above in self._opaque:
                return None
            inode = above
        hides_the_rest = not stat.S_ISDIR(entry.mode) or entry.attributes.get(self._marks + b"opaque") == b"y"
        if inode.children is not None and hides_the_rest:
            self._opaque.add(inode)
        return inode

    def _add(self, entry: Entry, stream: Stream, cut: bytes = b"") -> Inode:
        if entry.attributes:
            kept = {
                name: value
                for name, value in entry.attributes.items()
                if not name.startswith((*_LEFT_OUT, self._marks))
            }
            entry = msgspec.structs.replace(entry, attributes=kept)
        if not (cut and 0 < sum(map(len, entry.runs)) == entry.size <= _LARGEST_CUT):
            return self._erofs.add(entry, stream.contents(entry))
        rest = b"".join(piece for _, piece in stream.contents(entry)).replace(cut, b"")
        entry = msgspec.structs.replace(entry, size=len(rest), runs=(range(len(rest)),))
        return self._erofs.add(entry, [(0, memoryview(rest))])

    def finish(self) -> None:
        assert self._top is not None
        for inode, _ in with_parents(self._top):
            if inode.children is None:
                continue
            if inode in self._opaque:
                inode.attributes += pack_attributes({_OPAQUE: b"y"})
            if any(map(_is_whiteout, inode.children.values())):
                inode.attributes += pack_attributes({_MAY_HOLD_WHITEOUTS: b""})
        self._erofs.finish(self._top)

    def outline(self, below: Sequence[Outline]) -> Outline:
        """A link below that is deleted or replaced counts as under a directory: either way, it is gone."""
        directories = {path for lower in below for path in lower.links if self._hides(path)}
        links = {}
        for path, inode in self._paths():
            if inode.children is None:
                links[path] = inode.entry.target
            else:
                directories.add(path)
        return Outline(sorted(directories - links.keys()), dict(sorted(links.items())))

    def _paths(self) -> Iterator[tuple[bytes, Inode]]:
        """Of the directories and the symlinks."""
        assert self._top is not None
        unvisited = [(b"", self._top)]
        while unvisited:
            prefix, directory = unvisited.pop()
            for name, inode in (directory.children or {}).items():
                if inode.children is not None or inode.entry.target:
                    self._allowance.spend(metadata=len(prefix) + len(inode.entry.target))
                    yield prefix + name, inode
                if inode.children:
                    unvisited.append((prefix + name + b"/", inode))

    def _hides(self, path: bytes) -> bool:
        inode = self._top
        for name in path.split(b"/"):
            assert inode is not None
            if inode.children is None or inode in self._opaque:
                return True
            if (inode := inode.children.get(name)) is None:
                return False
        return True


def _is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.entry.mode) and not inode.entry.device
