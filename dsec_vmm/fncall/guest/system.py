"""What the server asks of Linux."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal

SET_DUMPABLE = 4
SET_CHILD_SUBREAPER = 36
SET_NO_NEW_PRIVS = 38

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _fflush = _libc.prctl, _libc.fflush
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def turn_on(option: int) -> None:
    if _prctl(option, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")


def set_oom_score(score: int) -> None:
    fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    try:
        os.write(fd, b"%d" % score)
    finally:
        os.close(fd)


def flush_c_streams() -> None:
    _fflush(None)


def kill_user(uid: int) -> None:
    """Signals all of a user's processes in one step of the kernel, which no chain of forks can outrun."""
    pid = os.fork()
    if not pid:
        try:
            # The effective id lets it signal them. The other two keep them from signalling it.
            os.setresuid(uid + 1, uid, uid + 1)
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def write_all(fd: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def read_exactly(fd: int, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        piece = os.read(fd, min(size - len(data), 1 << 16))
        if not piece:
            raise EOFError("the other end has gone")
        data += piece
    return data
