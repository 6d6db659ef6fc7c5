"""The kinds of source, and how each becomes a tree of files."""

import contextlib
import gzip
import os
import re
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dsec.errors import ImageNotFound, InvalidSpec
from dsec_fs.images import registry
from dsec_fs.images.errors import ImportFailed, ProgramFailed
from dsec_fs.images.oci import copy_image, unpack_image
from dsec_fs.images.tools import Job
from dsec_fs.store import Manifest

_KINDS = "docker://REF, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE, a directory or a tar of a root"
_IF_DISK = "for a bootable disk, run `dsec-fs import --disk FILE NAME`"
_SAVED_LAYER = re.compile(r"[0-9a-f]{64}(\.tar|\.json)?")


@dataclass(frozen=True)
class Tree:
    root: Path
    manifest: Manifest = field(default_factory=Manifest)
    """All but the layer itself."""


class LayerCache:
    """OCI layers that the imports of one batch share. One fetches at a time, so none is fetched twice."""

    def __init__(self, folder: Path, limit: int = 20 << 30) -> None:
        self._folder, self._limit = folder, limit
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def fetching(self) -> Iterator[Path]:
        with self._lock:
            yield self._folder
            kept = 0
            files = [(file.stat(), file) for file in self._folder.glob("*/*")]
            for status, file in sorted(files, key=lambda each: -each[0].st_mtime):
                kept += status.st_size
                if kept > self._limit:
                    file.unlink()  # an import that still needs it has a link of its own


def read_source(job: Job, layers: LayerCache | None = None) -> Tree:
    root = job.folder / "root"
    blobs = job.folder / "blobs"
    kind, _, rest = job.source.partition(":")
    if job.source.startswith("docker://"):
        _need_root(job)
        with layers.fetching() if layers else contextlib.nullcontext(blobs) as shared:
            registry.pull(job, job.source, shared)
    elif kind in ("oci", "oci-archive", "docker-archive") and rest:
        _need_root(job)
        path, tag = _split_tag(rest)
        if kind == "docker-archive" and _is_gzip(path):
            _inflate(job, path, job.folder / "source")
        else:
            (job.folder / "source").symlink_to(path)  # skopeo would cut the path at its first colon
        copy_image(job, f"{kind}:source{tag}", blobs)
    else:
        path = _existing(job.source)
        if path.is_dir():
            _refuse_layout(job, set(os.listdir(path)), "oci", "")
            return Tree(path)
        if not path.is_file():
            raise InvalidSpec(f"{job.source} is a pipe or a device; save the tar in a file first")
        untar(job, path, root)
        return Tree(root)
    return Tree(root, unpack_image(job, root))


def untar(job: Job, archive: Path, root: Path) -> None:
    """GNU tar keeps holes, refuses `..`, and makes links that lead outside only once all else is written."""
    _need_root(job)
    root.mkdir()
    root.chmod(0o755)
    keep = [
        "--numeric-owner",
        "--same-owner",
        "--same-permissions",
        "--xattrs",
        "--xattrs-include=*",
        "--acls",
    ]
    command = ["tar", "-x", *keep, "--warning=none", "--force-local", "-f", str(archive), "-C", str(root)]
    try:
        job.run("unpacking", command)
    except ProgramFailed as error:
        if "does not look like a tar" in str(error):
            raise ProgramFailed(f"{error}; {_IF_DISK}", error.output) from None
        raise
    if not (names := set(os.listdir(root))):
        raise ImportFailed(f"{job.source} holds no files, so it may be no tar; {_IF_DISK}")
    _refuse_layout(job, names, "oci-archive", "docker-archive")


def _is_gzip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _inflate(job: Job, archive: Path, target: Path) -> None:
    """skopeo 1.9 garbles what `docker save | gzip` writes."""
    try:
        with gzip.open(archive) as source, target.open("wb") as plain:
            while piece := source.read(1 << 20):
                plain.write(piece)
                job.progress("decompressing", plain.tell(), None)
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise ImportFailed(f"{job.source} is damaged: {error}") from None


def _refuse_layout(job: Job, names: set[str], oci: str, docker: str) -> None:
    """Taken for a root, a saved image would import without complaint and then run nothing."""
    saved = "manifest.json" in names and ("repositories" in names or any(map(_SAVED_LAYER.fullmatch, names)))
    if kind := docker if docker and saved else oci if {"oci-layout", "index.json"} <= names else "":
        raise InvalidSpec(f"{job.source} is a saved image and not a root; import it as {kind}:{job.source}")


def _need_root(job: Job) -> None:
    if os.geteuid():
        raise ImportFailed(f"importing {job.source} needs root, to keep the owners of its files")


def _split_tag(text: str) -> tuple[Path, str]:
    """The longest start of the text that is a path, and the rest with its colon."""
    for end in [len(text), *reversed([at for at, char in enumerate(text) if char == ":" and at])]:
        if os.path.exists(path := os.path.expanduser(text[:end])):
            return Path(path).resolve(), text[end:]
    raise ImageNotFound(f"{text.partition(':')[0]} does not exist")


def _existing(source: str) -> Path:
    if os.path.exists(path := os.path.expanduser(source)):
        return Path(path).resolve()
    raise ImageNotFound(f"{source!r} does not exist; a source is {_KINDS}")
