"""Flattens an OCI image into a tree: skopeo brings it into one layout, and umoci applies its layers."""

import gzip
import hashlib
import os
import platform
import tarfile
import zlib
from pathlib import Path
from typing import IO, TypeVar, cast

import msgspec
import zstandard

from dsec_fs.images.errors import ImportFailed, ProgramFailed
from dsec_fs.images.tools import Job
from dsec_fs.store import ImageConfig, Manifest, keys

MAX_OCI_LAYERS = 500
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_TAR = "application/vnd.oci.image.layer.v1.tar"
_GZIP, _ZSTD = f"{_TAR}+gzip", f"{_TAR}+zstd"
_PIECE = 1 << 20

T = TypeVar("T")


class _Descriptor(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] = {}

    @property
    def file(self) -> str:
        return self.digest.replace(":", "/")


class _Index(msgspec.Struct, rename="camel"):
    schema_version: int
    manifests: list[_Descriptor]


class _Manifest(msgspec.Struct, rename="camel"):
    schema_version: int
    config: _Descriptor
    layers: list[_Descriptor] | None = None


class _Run(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None


class _Root(msgspec.Struct):
    diff_ids: list[str] | None = None
    type: str = "layers"


class Config(msgspec.Struct):
    rootfs: _Root
    architecture: str = ""
    os: str = "linux"
    config: _Run | None = None

    def settings(self) -> ImageConfig:
        run = self.config or _Run()
        pairs = (each.partition("=") for each in run.env or ())
        return ImageConfig(
            env={name: value for name, equals, value in pairs if name and equals},
            user=run.user or "",
            workdir=os.path.join("/", run.working_dir) if run.working_dir else "",
            entrypoint=tuple(run.entrypoint or ()),
            command=tuple(run.cmd or ()),
        )


def describe(config: ImageConfig, layers: list[str]) -> Config:
    """The reverse of `Config.settings`."""
    env = [f"{name}={value}" for name, value in config.env.items()]
    run = _Run(
        env, config.user, config.workdir, list(config.entrypoint) or None, list(config.command) or None
    )
    return Config(_Root(layers), _ARCHITECTURES[platform.machine()], config=run)


def copy_image(
    job: Job, source: str, blobs: os.PathLike[str], *options: str, stall_seconds: float | None = None
) -> None:
    """Copies an image into the job's folder. Of its layers, those that are in `blobs` are not fetched."""
    # skopeo cannot be told of a path with a colon, so the layout's is relative.
    options += ("--remove-signatures", "--dest-oci-accept-uncompressed-layers", "--tmpdir", str(job.folder))
    options += ("--dest-shared-blob-dir", os.fspath(blobs))
    job.run(
        "fetching",
        ["skopeo", "copy", "-q", *options, source, "oci:layout:image"],
        stall_seconds=stall_seconds,
    )
    own = job.folder / "layout/blobs"
    (own / "sha256").mkdir(parents=True, exist_ok=True)
    (top,) = _read(job, "index.json", _Index).manifests
    os.link(Path(blobs, top.file), own / top.file)
    manifest = _read(job, f"blobs/{top.file}", _Manifest)
    for file in {each.file for each in (manifest.config, *(manifest.layers or ()))}:
        if not Path(blobs, file).exists():
            raise ImportFailed(f"{job.source} has a layer that is kept outside its registry")
        os.link(Path(blobs, file), own / file)
        os.utime(own / file)  # for whoever bounds `blobs`


def unpack_image(job: Job, root: Path) -> Manifest:
    """Makes `root` out of what `copy_image` left, and returns a manifest that lacks only the layer."""
    (top,) = _read(job, "index.json", _Index).manifests
    manifest = _read(job, f"blobs/{top.file}", _Manifest)
    config = _read(job, f"blobs/{manifest.config.file}", Config)
    here = _ARCHITECTURES.get(platform.machine(), platform.machine())
    if config.os not in ("linux", "") or config.architecture not in (here, platform.machine(), ""):
        raise ImportFailed(f"{job.source} is for {config.os}/{config.architecture}, not for linux/{here}")
    layers, hashes = manifest.layers or [], config.rootfs.diff_ids or []
    if len(layers) > MAX_OCI_LAYERS:
        raise ImportFailed(f"{job.source} has {len(layers)} layers, past the limit of {MAX_OCI_LAYERS}")
    if not all(keys.is_digest(each.removeprefix("sha256:")) for each in hashes):
        raise ImportFailed(f"the config of {job.source} names a layer by what is not a SHA-256 digest")
    if len(layers) != len(hashes):
        raise ImportFailed(f"{job.source} has {len(layers)} layers, but its config lists {len(hashes)}")

    # umoci 0.4 knows neither zstd nor PAX global headers. Rewriting costs a pass, so it is not the rule.
    layers = [_label(job, layer) for layer in layers]
    try:
        _apply(job, top, layers, hashes, root, rewrite=any(each.media_type == _ZSTD for each in layers))
    except ProgramFailed as error:
        if "unknown typeflag" not in error.output:
            raise
        _apply(job, top, layers, hashes, root, rewrite=True)

    return Manifest(config.settings(), oci_layers=tuple(each.removeprefix("sha256:") for each in hashes))


def _read(job: Job, name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode((job.folder / "layout" / name).read_bytes(), type=kind)
    except (msgspec.DecodeError, ValueError) as error:
        raise ImportFailed(f"{job.source} is not a container image: {error}") from None


def _label(job: Job, layer: _Descriptor) -> _Descriptor:
    """Says how a layer is really compressed: skopeo calls the plain layers of a Docker archive gzipped."""
    with open(job.folder / "layout/blobs" / layer.file, "rb") as file:
        start = file.read(4)
    skippable = start[1:] == b"\x2a\x4d\x18"
    kind = (
        _GZIP if start[:2] == b"\x1f\x8b" else _ZSTD if start == zstandard.FRAME_HEADER or skippable else _TAR
    )
    return _Descriptor(kind, layer.digest, layer.size)


def _apply(
    job: Job, top: _Descriptor, layers: list[_Descriptor], hashes: list[str], root: Path, *, rewrite: bool
) -> None:
    if rewrite:
        layers = [_rewrite_layer(job, layer) for layer in layers]
        hashes = [layer.digest for layer in layers]
    config = Config(_Root(hashes))
    manifest = _Manifest(2, _add_json(job, "application/vnd.oci.image.config.v1+json", config), layers)
    entry = msgspec.structs.replace(_add_json(job, top.media_type, manifest), annotations=top.annotations)
    (job.folder / "layout/index.json").write_bytes(msgspec.json.encode(_Index(2, [entry])))
    job.run("unpacking", ["umoci", "raw", "unpack", "--image", "layout:image", root])


def _rewrite_layer(job: Job, layer: _Descriptor) -> _Descriptor:
    """Makes it a plain tar without global headers."""
    path = job.folder / "layer.tar"
    try:
        with _open_layer(job, layer) as source, open(path, "wb") as target:
            while piece := source.read(_PIECE):
                target.write(piece)
                job.progress("decompressing", target.tell(), None)
        if path.stat().st_size:
            _blank_global_headers(path)
    except (tarfile.TarError, zstandard.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise ImportFailed(f"layer {layer.digest} of {job.source} is damaged: {error}") from None
    return _add(job, _TAR, path)


def _open_layer(job: Job, layer: _Descriptor) -> IO[bytes]:
    path = job.folder / "layout/blobs" / layer.file
    if layer.media_type == _ZSTD:
        return zstandard.ZstdDecompressor().stream_reader(path.open("rb"), read_across_frames=True)
    return cast(IO[bytes], gzip.open(path)) if layer.media_type == _GZIP else path.open("rb")


def _blank_global_headers(path: Path) -> None:
    """Turns each into a header of the next entry that holds only a comment. Docker ignores them too."""
    with tarfile.open(path, "r:") as archive, open(path, "r+b") as file:
        end = 0
        while entry := archive.next():
            if entry.offset > end:
                file.seek(end)
                file.write(_comment(entry.offset - end))
            end = archive.offset
            archive.members.clear()  # type: ignore[attr-defined]  # or memory grows with the layer


def _comment(size: int) -> bytes:
    header = tarfile.TarInfo("comment")
    header.type, header.size = tarfile.XHDTYPE, size - tarfile.BLOCKSIZE
    record = f"{header.size} comment=".encode().ljust(header.size - 1, b"-") + b"\n" if header.size else b""
    return header.tobuf(tarfile.USTAR_FORMAT) + record


def _add_json(job: Job, media_type: str, value: object) -> _Descriptor:
    (job.folder / "blob.json").write_bytes(msgspec.json.encode(value))
    return _add(job, media_type, job.folder / "blob.json")


def _add(job: Job, media_type: str, path: Path) -> _Descriptor:
    with open(path, "rb") as file:
        added = _Descriptor(
            media_type, f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", file.tell()
        )
    path.replace(job.folder / "layout/blobs" / added.file)
    return added
