"""The FUSE mount that shows each blob as a file. docs/mount.md describes it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsec_fs.mount.handle import Mount, open_mount, stop_mount

__all__ = ["Mount", "open_mount", "stop_mount"]


def __getattr__(name: str) -> object:
    """These need trio, which most `dsec-fs` commands would import for nothing."""
    if name in __all__:
        return getattr(importlib.import_module("dsec_fs.mount.handle"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
