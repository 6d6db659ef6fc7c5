"""Stacking layers, and knowing without mounting them whether one would hide a link of another.

In overlayfs an upper layer's directory `lib` replaces a lower layer's link `lib -> usr/lib` and does not
merge with what it points to, which would leave the sandbox without its libraries.
"""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import zstandard

from dsec.commandline import printable
from dsec.errors import InvalidSpec
from dsec.spec import MAX_LAYERS
from dsec_fs.store import Blob, Damaged, Manifest


class Outline(msgspec.Struct, frozen=True):
    directories: list[bytes]
    """In a committed layer, also the links of its image that it has deleted or replaced."""
    links: dict[bytes, bytes]


def outline_of(root: Path) -> bytes:
    """What `stack` needs to know of a tree. It stays packed in the manifest, since most uses never stack."""
    top = os.path.join(os.fsencode(root), b"")
    directories, links, unvisited = [], {}, [top]
    while unvisited:
        with os.scandir(unvisited.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    links[entry.path[len(top) :]] = os.readlink(entry.path)
                elif entry.is_dir():
                    directories.append(entry.path[len(top) :])
                    unvisited.append(entry.path)
    return pack(Outline(sorted(directories), dict(sorted(links.items()))))


def pack(outline: Outline) -> bytes:
    return zstandard.compress(msgspec.msgpack.encode(outline), 9)


def stack(manifests: Sequence[Manifest], names: Sequence[str] = ()) -> tuple[Blob, ...]:
    """The layers of an image and of those above it, lowest first. `names` are only for messages."""
    names = names or [manifest.source or "an image" for manifest in manifests]
    for manifest, name in zip(manifests, names, strict=True):
        if manifest.config.boot:
            raise InvalidSpec(f"{name} is a bootable disk, so it can neither have layers nor be one")
        if not manifest.layers:
            raise InvalidSpec(f"{name} holds no file system, so a sandbox cannot start on it")
    layers = [layer for manifest in manifests for layer in manifest.layers]
    if len(layers) > MAX_LAYERS:
        raise InvalidSpec(f"layers: {len(layers)} in all is past the limit of {MAX_LAYERS}")
    if len(manifests) > 1:
        _check_links(tuple((name, each.outlines) for name, each in zip(names, manifests, strict=True)))
    # overlayfs refuses a layer twice, and only its highest place can show.
    return tuple(reversed(dict.fromkeys(reversed(layers))))


@functools.lru_cache(maxsize=256)
def _check_links(images: tuple[tuple[str, tuple[bytes, ...]], ...]) -> None:
    links: dict[bytes, tuple[bytes, str]] = {}
    for name, outlines in images:
        for number, packed in enumerate(outlines):
            outline = unpack(packed, name)
            for directory in outline.directories:
                # An image's own later layers were made above its earlier ones, and mean what they hide.
                if (hidden := links.pop(directory, None)) and (number == 0 or hidden[1] != name):
                    raise InvalidSpec(_describe_clash(name, directory, *hidden))
            links.update((path, (target, name)) for path, target in outline.links.items())


def unpack(packed: bytes, name: str) -> Outline:
    try:
        return msgspec.msgpack.decode(zstandard.decompress(packed), type=Outline)
    except (zstandard.ZstdError, msgspec.DecodeError):
        raise Damaged(f"the manifest of {name} is damaged") from None


def _describe_clash(upper: str, directory: bytes, link_target: bytes, lower: str) -> str:
    path, target = f"/{os.fsdecode(directory)}", os.fsdecode(link_target)
    place = os.path.normpath(os.path.join(os.path.dirname(path), target))
    return printable(
        f"layers: the directory {path} of {upper} would hide the link {path} -> {target} of {lower};"
        f" move its files to {place} and import it again"
    )
