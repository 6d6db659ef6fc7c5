"""Giving the node's freed memory back to the host. Only glibc needs to be told."""

import ctypes

import trio

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8
_TRIM_SECONDS = 10


def use_one_arena() -> None:
    """Before any thread starts. Nothing can trim the top of a thread's own arena."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    _libc.malloc_trim(0)


async def keep_trimmed() -> None:
    """Or each burst of saves and answers would leave the node as large as it made it."""
    while True:
        await trio.sleep(_TRIM_SECONDS)
        await trio.to_thread.run_sync(trim)
