"""What a node remembers across a restart, in SQLite.

A write is on its way to the disk before the call returns, so it survives `kill -9`. It is not synced: a
host that loses power has lost its sandboxes too, and the file stays whole.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dsec.errors import Cause, Error
from dsec.home import Home
from dsec.wire import codec
from dsec.wire.models import SandboxInfo

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE operations (key TEXT PRIMARY KEY, begun REAL NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Record(msgspec.Struct, frozen=True):
    """A sandbox that was made whole, and has not been closed."""

    info: SandboxInfo
    hold: str | None = None
    ticket: str = ""
    """Of the order that made it."""
    paused: float | None = None
    """Since when. Until it goes on, `info.expires` is as it stood then."""
    forks: int = 0
    """The least number that its next fork's key may have."""
    cause: Cause | None = None
    ended: float | None = None


class State:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            self._db = sqlite3.connect(path, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    @classmethod
    def of(cls, home: Home) -> "State":
        return cls(home.private("node") / "state.db")

    def _prepare(self) -> None:
        [(version,)] = self._run("PRAGMA user_version")
        if version > FORMAT:
            raise Error(
                f"{self._path} has format version {version}, and this dsec reads up to {FORMAT}; upgrade it"
            )
        with self._errors():
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                + ("" if version else _SCHEMA)
            )

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise Error(f"the node cannot use its state in {self._path}: {error}") from None

    def _run(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        with self._errors():
            return self._db.execute(statement, values).fetchall()

    def records(self) -> list[Record]:
        return [codec.decode(record, Record) for (record,) in self._run("SELECT record FROM sandboxes")]

    def save(self, *records: Record) -> None:
        """All of them, or none."""
        values = [value for record in records for value in (record.info.id, codec.encode(record))]
        self._run(f"INSERT OR REPLACE INTO sandboxes VALUES {', '.join(['(?, ?)'] * len(records))}", *values)

    def delete(self, sandbox: str) -> None:
        self._run("DELETE FROM sandboxes WHERE id = ?", sandbox)

    def delete_all(self) -> None:
        self._run("DELETE FROM sandboxes")

    def begin_operation(self, key: str, now: float) -> bool:
        """Notes that an operation is about to run. False if it has been noted before."""
        return bool(self._run("INSERT OR IGNORE INTO operations VALUES (?, ?) RETURNING 1", key, now))

    def forget_operations(self, before: float) -> None:
        first_kept = "SELECT rowid FROM operations WHERE begun >= ? ORDER BY rowid LIMIT 1"
        self._run(f"DELETE FROM operations WHERE rowid < coalesce(({first_kept}), 1 << 62)", before)
