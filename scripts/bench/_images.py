"""Images for the benchmarks of the store."""

import random
import subprocess
from pathlib import Path

from dsec_fs.store import Store, keys
from scripts.scratch import PREBUILT_STORE

MB = 1_000_000
ADDED = 5 * MB
_FOLDERS = ("etc", "opt", "usr/bin", "usr/lib/python3/dist-packages", "var/lib")
_FILES = 50


def base_tree(folder: Path) -> Path:
    """A copy of the files of dsec/base."""
    store, image, mounted, tree = (
        Store(PREBUILT_STORE),
        folder / "base.erofs",
        folder / "base",
        folder / "tree",
    )
    (layer,) = store.resolve("dsec/base").layers
    store.copy_blob(layer, image)
    mounted.mkdir()
    script = 'mount -t erofs -o loop,ro "$1" "$2" && cp -a "$2" "$3"'
    subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", image, mounted, tree], check=True)
    image.unlink()
    return tree


def added_files(seed: int) -> dict[str, bytes]:
    """`ADDED` incompressible bytes, in files all over a Debian tree."""
    source = random.Random(seed)
    return {
        f"{_FOLDERS[n % len(_FOLDERS)]}/added-{seed}-{n}": source.randbytes(ADDED // _FILES)
        for n in range(_FILES)
    }


def stored_bytes(store: Store) -> int:
    return sum(listed.size for folder in keys.FOLDERS for listed in store.origin.list(folder))
