"""What operations on a sandbox return."""

from typing import Final, Literal

import msgspec

STDOUT: Final = -2
"""As `stderr=`, sends a command's errors into its output. The same value as `subprocess.STDOUT`."""


class Result(msgspec.Struct, frozen=True):
    """How a command ended. Failing, timing out and running out of memory are all results."""

    exit_code: int
    """128 plus the signal's number after death by a signal; 126 or 127 with `start_error`."""
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    truncated: bool = False
    """A stream passed `max_output`: its head and its tail are kept."""
    oom_killed: bool = False
    start_error: str | None = None

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


class FileInfo(msgspec.Struct, frozen=True):
    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    """The permission bits, with setuid, setgid and sticky."""
    uid: int
    gid: int
    mtime: float
