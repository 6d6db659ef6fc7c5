"""Giving the node's freed memory back to the host. Only glibc needs to be told."""

import ctypes

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Before any thread starts. Nothing can trim the top of a thread's own arena."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    _libc.malloc_trim(0)
