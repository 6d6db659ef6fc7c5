"""Sees every call and every fault, and judges which failures a fault explains."""

import collections
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import dsec

T = TypeVar("T")

Kind = Literal["wrong", "lost", "hung", "unexplained", "leaked"]

HANG_SECONDS = 240
"""No call, with its repeats, may take longer."""

_SETTLE_SECONDS = 10
"""A fault explains failures for this long after it is mended: leases and back-offs have to run out."""


class Broken(Exception):
    """A promise that dsec did not keep."""

    def __init__(self, kind: Kind, what: str) -> None:
        super().__init__(what)
        self.kind: Kind = kind


@dataclass
class _Fault:
    fatal_on: str | None
    """The node whose running sandboxes it may take."""
    ended: float = math.inf


class Witness:
    def __init__(self) -> None:
        self.counts = collections.Counter[str]()
        self.faults = collections.Counter[str]()
        self.broken: list[Broken] = []
        self._history: list[_Fault] = []
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        print(f"{time.strftime('%T')} {text}", file=sys.stderr, flush=True)

    def count(self, what: str, n: int = 1) -> None:
        with self._lock:
            self.counts[what] += n

    def note(self, kind: Kind, what: str) -> None:
        self.broken.append(Broken(kind, what))
        self.say(f"{kind.upper()}: {what}")

    @contextlib.contextmanager
    def fault(self, name: str, where: str, fatal: bool) -> Iterator[None]:
        self.say(f"{name} ({where})")
        self._history.append(fault := _Fault(where if fatal else None))
        try:
            yield
        finally:
            fault.ended = time.monotonic()
            self.faults[name] += 1
            self.say(f"mended: {name}")

    def _since(self, instant: float) -> list[_Fault]:
        return [fault for fault in self._history if fault.ended + _SETTLE_SECONDS > instant]

    def fatal_since(self, instant: float) -> set[str]:
        """The nodes that may have lost their running sandboxes."""
        return {fault.fatal_on for fault in self._since(instant) if fault.fatal_on}

    def attempt(self, call: Callable[[], T]) -> list[T]:
        """The call's result; or nothing, if it failed in a way that leaves open whether it took effect."""
        began = time.monotonic()
        try:
            result = call()
        except dsec.Error as error:
            if type(error) not in (dsec.Error, dsec.Unreachable, dsec.NoCapacity):
                raise
            if not self._since(began):
                raise Broken("unexplained", f"with nothing amiss: {error!r}") from error
            self.count("refused")
            return []
        self.count("calls")
        return [result]

    def insist(self, call: Callable[[], T]) -> T:
        deadline = time.monotonic() + HANG_SECONDS
        while not (answer := self.attempt(call)) and time.monotonic() < deadline:
            time.sleep(0.5)
        if not answer or time.monotonic() > deadline:
            raise Broken("hung", f"a call got no answer in {HANG_SECONDS} s")
        return answer[0]
