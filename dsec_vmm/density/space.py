"""The room on the host's disk. Scratch disks are sparse, so a write inside a sandbox fails if there is none.

Neither a loop device nor Firecracker says that one has. But even a write that fails moves its file's time of
change. So a sandbox is taken for hurt if its disk has been written since the host's was last seen to have room.
"""

import contextlib
import os
import time
from pathlib import Path

from dsec.errors import NoCapacity
from dsec.units import format_size

_FULL = 16 << 20
"""File systems begin to refuse writes a little before they show none free."""
_NEAR = 4 << 30
_CLOCK_TICK = 0.02  # the times of files are coarse


class Space:
    def __init__(self, folder: Path, reserve: int | None) -> None:
        self._folder = folder
        disk = os.statvfs(folder)
        default = min(1 << 30, disk.f_blocks * disk.f_frsize // 20)
        self._reserve = max(default if reserve is None else reserve, 2 * _FULL)
        # Its time tells the next host when this one last saw room.
        self._note = folder / "had-room"
        self._had_room_at = self._note.stat().st_mtime if self._note.exists() else time.time()
        self.free = 0
        self.full_since: float | None = None
        """Stays set until `settle`, so that no sandbox misses a spell that has passed."""
        self.look()

    @property
    def low(self) -> bool:
        return self.free < self._reserve

    @property
    def look_again_in(self) -> float:
        return 0.05 if self.free < _NEAR else 1.0

    @property
    def has_recovered(self) -> bool:
        return self.full_since is not None and self.free >= _FULL

    def look(self) -> None:
        now, disk = time.time(), os.statvfs(self._folder)
        self.free = disk.f_bavail * disk.f_frsize
        if self.free >= _FULL:
            if int(now) != int(self._had_room_at):
                with contextlib.suppress(OSError):
                    self._note.touch()
            self._had_room_at = now
        elif self.full_since is None:
            self.full_since = self._had_room_at - _CLOCK_TICK

    def settle(self) -> None:
        """Every sandbox has been asked `has_hurt` since the last `look`."""
        if self.has_recovered:
            self.full_since = None

    def has_hurt(self, scratch: Path) -> bool:
        try:
            return self.full_since is not None and scratch.stat().st_mtime >= self.full_since
        except FileNotFoundError:
            return False

    def demand_room(self) -> None:
        self.look()
        if self.low:
            raise NoCapacity(
                f"the host's disk is nearly full: {self._folder.parent} has {format_size(self.free >> 20 << 20)} "
                f"free, and keeps {format_size(self._reserve >> 20 << 20)} for the sandboxes that are running"
            )
