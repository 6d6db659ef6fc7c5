"""Runs the programs that convert images, so that each reports progress and ends with its caller."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dsec.commandline import printable
from dsec_fs.images.errors import ProgramFailed
from dsec_fs.programs import find
from dsec_fs.store import Progress
from dsec_fs.store.reach import EVERYWHERE, Reach

_REPORT_SECONDS = 0.2
_KEPT_OUTPUT = 16 << 10
_COMPLAINT = re.compile(
    r"^(?:E: |<E> erofs: |\S*tar: (?!Removing|Exiting|Child|Error is not)|.*level=fatal |\s*\u2a2f )(.*)",
    re.M,
)


@dataclass(frozen=True)
class Job:
    """One import."""

    source: str
    """As the user gave it."""
    folder: Path
    progress: Progress
    reach: Reach = EVERYWHERE
    logins: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The caller's own, as `USER:PASSWORD` in base64 by host. They come before those of this host."""

    def run(
        self,
        stage: str,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        stall_seconds: float | None = None,
    ) -> None:
        """Reports the bytes that the program has written, and gives up if they stall for that long."""
        self.progress(stage, 0, None)
        program = os.fspath(command[0])
        with subprocess.Popen(
            [find("setpriv"), "--pdeathsig", "KILL", "--", find(program), *command[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self.folder,
            env={**os.environ, "LC_ALL": "C", "TMPDIR": str(self.folder), "TAR_OPTIONS": "", **(env or {})},
            umask=0o022,
            start_new_session=True,
        ) as process:
            try:
                output = self._watch(stage, process, stall_seconds)
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()  # until its children too have let go of the folder
                raise
        if process.returncode:
            text = output.decode(errors="replace").strip()
            causes = _COMPLAINT.findall(text) or text.splitlines()[-1:]
            cause = causes[0].removeprefix("msg=").strip('" \t') if causes else ""
            raise self._failure(stage, cause or f"{program} ended with status {process.returncode}", text)

    def _watch(self, stage: str, process: subprocess.Popen[bytes], stall_seconds: float | None) -> bytes:
        """Returns the end of the output. It is kept in memory, since it may have to tell of a full disk."""
        assert process.stdout
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        output, written, moved = b"", 0, time.monotonic()
        while True:
            if poller.poll(_REPORT_SECONDS * 1000):
                if not (data := os.read(process.stdout.fileno(), _KEPT_OUTPUT)):
                    return output
                output = (output + data)[-_KEPT_OUTPUT:]
            if (now := _written(process.pid)) > written:
                written, moved = now, time.monotonic()
            if stall_seconds and time.monotonic() - moved > stall_seconds:
                raise self._failure(stage, f"timed out after {stall_seconds:g} s of silence", "")
            self.progress(stage, written, None)

    def _failure(self, stage: str, cause: str, output: str) -> ProgramFailed:
        if re.search(r"erofs: .*\[Error (5|28)\]", output):
            # mkfs.erofs 1.5 calls a short write EIO.
            cause += f"; {self.folder.parent} needs room for the image twice (set TMPDIR to move it)"
        elif re.search(r"(?i)no space left|Wrote only \d+ of", output):
            cause = f"no space left in {self.folder.parent}; make room, or set TMPDIR"
        return ProgramFailed(printable(f"{stage} {self.source} failed: {cause}"), output or cause)


def _written(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text()):
            return int(found[1])
    return 0
