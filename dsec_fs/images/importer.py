"""The path of every import: source, tree, EROFS file, blob, tag."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from dsec.errors import ImageNotFound, InvalidSpec
from dsec_fs.images import disks, recipes, registry
from dsec_fs.images.errors import ImportFailed
from dsec_fs.images.guest_agent import holds_agent
from dsec_fs.images.outline import outline_of
from dsec_fs.images.parents import choose_parents, leave_hints
from dsec_fs.images.sources import LayerCache, Tree, read_source
from dsec_fs.images.tools import Job
from dsec_fs.images.workspace import exclusive, workspace
from dsec_fs.programs import find
from dsec_fs.store import ImageConfig, Manifest, Progress, Store, canonical_name, keys
from dsec_fs.store.manifest import DISK, Boot
from dsec_fs.store.reach import Reach

# Every file's data starts on a block, and nothing differs by chance, so like trees give like chunks.
_LAYOUT = ["--chunksize=1048576", "-U64736563-0000-4000-8000-000000000001", "--preserve-mtime"]
# mkfs.erofs writes this in place of the time of the build, and lowers later times of files to it.
_FIXED_TIME = {"SOURCE_DATE_EPOCH": str(1 << 33)}


def import_image(
    store: Store,
    source: str | os.PathLike[str],
    name: str,
    progress: Progress | None = None,
    *,
    layers: LayerCache | None = None,
    logins: Mapping[str, str] | None = None,
) -> Manifest:
    """Imports a source under a name. If that fails, the store is as it was."""
    name = canonical_name(name)
    with _job(os.fspath(source), progress, store.reach, logins or {}) as job:
        return _store_tree(store, name, job, read_source(job, layers))


def import_disk(
    store: Store, source: str | os.PathLike[str], name: str, progress: Progress | None = None, **boot: Any
) -> Manifest:
    """As `import_image`, for a bootable disk. `boot` has fields of `Boot`; the others are read off the disk."""
    name = canonical_name(name)
    with _job(os.fspath(source), progress, store.reach, {}) as job:
        raw = disks.read_disk(job)
        with raw.open("rb") as file:
            boot.setdefault("firmware", disks.firmware_of(file))
        if "agent" not in boot:
            boot["agent"] = holds_agent(raw)
        return _store_disk(store, name, job, raw, ImageConfig(boot=Boot(**boot)))


def ensure_image(
    store: Store,
    name: str,
    progress: Progress | None = None,
    *,
    layers: LayerCache | None = None,
    logins: Mapping[str, str] | None = None,
) -> Manifest:
    """An image from the store, else built in, else from the registry. Callers that race make it once."""
    name = canonical_name(name)
    recipe = None
    try:
        return store.resolve(name)
    except ImageNotFound as error:
        if name.startswith(recipes.PREFIX):
            recipe, store = recipes.find_recipe(name), store.of(keys.SHARED)  # built once for all projects
        elif not registry.default_registry():
            raise ImageNotFound(f"{error}, and DSEC_REGISTRY is empty") from None
    report = progress or _ignore
    with exclusive(f"make {store.url} {store.project} {name}", lambda: report("waiting", 0, None)):
        with contextlib.suppress(ImageNotFound):
            return store.resolve(name)
        if recipe is None:
            return import_image(store, f"docker://{name}", name, progress, layers=layers, logins=logins)
        with _job(name, progress, store.reach, {}) as job:
            tree = recipes.build_recipe(job, recipe)
            if recipe.config.boot:
                return _store_disk(store, name, job, recipes.make_disk(job, tree), recipe.config)
            return _store_tree(store, name, job, tree)


def _ignore(_stage: str, _done: int, _total: int | None) -> None:
    pass


@contextlib.contextmanager
def _job(source: str, progress: Progress | None, reach: Reach, logins: Mapping[str, str]) -> Iterator[Job]:
    try:
        with workspace() as folder:
            yield Job(source, folder, progress or _ignore, reach, logins)
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):  # raised by `progress`
            raise
        advice = " in the temporary folder; make room, or set TMPDIR" if error.errno == errno.ENOSPC else ""
        raise ImportFailed(f"cannot import {source}: {error}{advice}") from error


def _conversion(root: Path, image: Path) -> list[str | Path]:
    """mkfs.erofs 1.5 stages its data in /tmp, and fails unless the image is on that file system too."""
    if os.geteuid() or os.stat("/tmp").st_dev == image.parent.stat().st_dev:
        return ["mkfs.erofs", "--quiet", *_LAYOUT, image, root]
    script = 'mkdir seen && mount --rbind "$0" seen && mount --rbind . /tmp && exec "$@"'
    mkfs = [find("mkfs.erofs"), "--quiet", *_LAYOUT, f"/tmp/{image.name}", "/tmp/seen"]
    return ["unshare", "--mount", "sh", "-c", script, root, *mkfs]


def _store_tree(store: Store, name: str, job: Job, tree: Tree) -> Manifest:
    for what, inner in (("the temporary folder", job.folder), ("the store", Path(store.url))):
        if inner.is_relative_to(tree.root):
            raise InvalidSpec(f"{job.source} cannot be imported, because it holds {what} {inner}")
    outline = outline_of(tree.root)
    image = job.folder / "layer.erofs"
    job.run("converting", _conversion(tree.root, image), env=_FIXED_TIME)
    source = os.fsencode(job.source).decode(errors="backslashreplace")
    # In turns: siblings that were stored side by side would each miss the other, and each keep their base.
    family = tree.manifest.oci_layers[:1] or name
    with (
        exclusive(f"store {store.url} {family}", lambda: job.progress("waiting", 0, None)),
        store.writer() as writer,
    ):
        layer = writer.put_blob(image, choose_parents(store, name, tree.manifest), job.progress)
        manifest = msgspec.structs.replace(tree.manifest, layers=(layer,), outlines=(outline,), source=source)
        store.tag(name, manifest, writer)
        leave_hints(store, manifest)
    return manifest


def _store_disk(store: Store, name: str, job: Job, raw: Path, config: ImageConfig) -> Manifest:
    manifest = Manifest(config, source=os.fsencode(job.source).decode(errors="backslashreplace"))
    with store.writer() as writer:
        disk = writer.put_blob(raw, choose_parents(store, name, manifest), job.progress)
        store.tag(name, manifest := msgspec.structs.replace(manifest, files={DISK: disk}), writer)
        leave_hints(store, manifest)
    return manifest
