"""FnCall: one Python function, run once in a process of its own. JSON goes in and JSON comes out."""

from typing import Any, Literal

import msgspec

MAX_JSON = 16 << 20
"""The most bytes in a call's source and arguments together, and in its value as JSON."""


class Call(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Runs `source` as a module, then calls its `function`."""

    source: str
    function: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    image: str = "dsec/base"
    preload: tuple[str, ...] = ()
    """Modules that are imported once, ahead of the calls."""
    timeout: float = 60.0
    memory: int = 512 << 20


class Failure(msgspec.Struct, frozen=True):
    """Why a function gave no value. It is the function's doing, never the platform's."""

    reason: Literal["exception", "timeout", "memory", "exit"]
    """`exit`: its process ended without an answer. A value that is not JSON is an `exception`."""
    message: str
    """One line, such as `ZeroDivisionError: division by zero`."""
    traceback: str = ""


class Outcome(msgspec.Struct, frozen=True):
    value: Any = None
    failure: Failure | None = None
    output: str = ""
    """The end of what the function printed, on either stream."""


class CallFailed(Exception):
    """The function raised, or passed a limit. It is no `dsec.Error`: the platform did its work."""

    def __init__(self, failure: Failure, output: str = "") -> None:
        super().__init__(failure, output)
        self.reason = failure.reason
        self.message = failure.message
        self.traceback = failure.traceback
        self.output = output

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.traceback}".rstrip()
