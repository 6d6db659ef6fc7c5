"""Harnesses and their agents catch exceptions and go on to a score, so a failure of dsec is made to last."""

import contextlib
from collections.abc import Iterator

import dsec


class Outage:
    def __init__(self) -> None:
        self._error: dsec.Error | None = None

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Remembers the first failure of the platform. A malformed request is not one."""
        try:
            yield
        except dsec.Error as error:
            if not isinstance(error, dsec.InvalidSpec):
                self._error = self._error or error
            raise

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        """As `noted`, but raises a failure that came before."""
        if self._error:
            raise self._error
        return self.noted()
