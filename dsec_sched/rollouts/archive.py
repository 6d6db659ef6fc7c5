"""A job in the store. Every method blocks, and may be called from any thread.

Nothing needs a compare-and-swap. A stream has one writer for each node, and a writer's entries are numbered
with no gap, so a reader asks for the next and never lists them. `gc` does not look into these folders.
"""

import bisect
import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterable
from typing import Literal, TypeVar

import msgspec

from dsec.wire import codec, log
from dsec.wire.models import SandboxInfo
from dsec_fs.store import Damaged, Missing, TooNew, keys
from dsec_fs.store.origin import Origin
from dsec_fs.store.parallel import in_parallel

VERSION = 1

_OFFSET_SIZE = 8


class _Object(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION


class Registration(_Object, frozen=True):
    name: str
    created: float


class Steering(_Object, frozen=True):
    lease: float | None = None
    paused: Literal["request", "lease"] | None = None


class _Closing(_Object, frozen=True):
    done: bool


class _Key(_Object, frozen=True):
    info: SandboxInfo


class _Claims(_Object, frozen=True):
    ids: list[str]


class Entry(_Object, frozen=True):
    """Trajectories that ended together. The totals are of this entry and all of its writer's before it."""

    ids: list[str] = []
    workers: list[str] = []
    totals: dict[str, int] = {}
    rewarded: int = 0
    reward: float = 0.0


T = TypeVar("T", bound=_Object)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _read(origin: Origin, key: str, kind: type[T]) -> T | None:
    try:
        fields = json.loads(origin.get(key))
        if (version := msgspec.convert(fields, _Object).version) > VERSION:
            raise TooNew(key, version, VERSION)
        return msgspec.convert(fields, kind)
    except Missing:
        return None
    except ValueError as error:
        raise Damaged(f"{key} in the store {origin.url} is damaged: {error}") from None


def registrations(origin: Origin, project: str) -> list[Registration]:
    found = (listed.key for listed in origin.list(f"jobs/{project}") if keys.is_object(listed.key))
    return list(filter(None, in_parallel(lambda key: _read(origin, key, Registration), found)))


class Archive:
    def __init__(self, origin: Origin, project: str, job: str) -> None:
        self.tag = _hash(f"{project} {job}")
        self._origin, self._name = origin, job
        self._registration = f"jobs/{project}/{self.tag}"
        self._folder = f"rollouts/{project}/{self.tag}"

    def _get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        with contextlib.suppress(Missing):
            return self._origin.get(f"{self._folder}/{name}", start, length)
        return None

    def _has(self, name: str) -> bool:
        with contextlib.suppress(Missing):
            return bool(self._origin.stat(f"{self._folder}/{name}"))
        return False

    def _put(self, name: str, data: bytes | _Object) -> None:
        self._origin.put(f"{self._folder}/{name}", data if isinstance(data, bytes) else codec.encode(data))

    def _read(self, name: str, kind: type[T]) -> T | None:
        return _read(self._origin, f"{self._folder}/{name}", kind)

    def _list(self, folder: str) -> dict[str, float]:
        found = self._origin.list(f"{self._folder}/{folder}")
        return {keys.leaf(listed.key): listed.modified for listed in found if keys.is_object(listed.key)}

    # The job

    def registration(self) -> Registration | None:
        return _read(self._origin, self._registration, Registration)

    def register(self) -> None:
        if not self.registration():
            self._origin.put(self._registration, codec.encode(Registration(self._name, time.time())))

    def steering(self) -> Steering:
        return self._read("steering", Steering) or Steering()

    def steer(self, steering: Steering) -> None:
        self._put("steering", steering)

    def closing(self) -> Literal["begun", "done"] | None:
        closing = self._read("closed", _Closing)
        return None if closing is None else "done" if closing.done else "begun"

    def close(self, *, done: bool) -> None:
        self._put("closed", _Closing(done))

    def delete(self) -> None:
        """Until the last two objects go, it is a closed job, and this may be repeated."""
        closed = f"{self._folder}/closed"
        self._origin.delete(
            [listed.key for listed in self._origin.list(self._folder) if listed.key != closed]
        )
        self._origin.delete([closed])
        self._origin.delete([self._registration])

    # Keys and payloads

    def key(self, key: str) -> SandboxInfo | None:
        """Its latest sandbox. The state says whether the trajectory has ended."""
        found = self._read(f"keys/{_hash(key)}", _Key)
        return found.info if found else None

    def put_key(self, info: SandboxInfo, *, ended: bool) -> None:
        if info.key is None:
            return
        last = self.key(info.key)
        if last is None or (ended if last.id == info.id else last.created <= info.created):
            self._put(f"keys/{_hash(info.key)}", _Key(info))

    def part(self, name: str) -> bytes | None:
        return self._get(f"parts/{name}")

    def put_part(self, name: str, data: bytes) -> None:
        if not self._has(f"parts/{name}"):
            self._put(f"parts/{name}", data)

    # Open trajectories

    def put_segment(self, id: str, number: int, offset: int, data: bytes) -> None:
        self._put(f"open/{id}.{number}", offset.to_bytes(_OFFSET_SIZE, "big") + data)

    def segments(self, id: str) -> bytes:
        """What the store has of an open log. A node that restarts numbers from 0 again, so they may overlap."""
        data = bytearray()
        for number in itertools.count():
            if (segment := self._get(f"open/{id}.{number}")) is None:
                break
            if (offset := int.from_bytes(segment[:_OFFSET_SIZE], "big")) <= len(data):
                data += segment[_OFFSET_SIZE + len(data) - offset :]
        return bytes(data)

    def delete_segments(self, id: str, at_least: int) -> None:
        count = next(n for n in itertools.count(at_least) if not self._has(f"open/{id}.{n}"))
        self._origin.delete(f"{self._folder}/open/{id}.{n}" for n in reversed(range(count)))

    def claim(self, home: str, ids: Iterable[str]) -> None:
        self._put(f"claims/{home}", _Claims(list(ids)))

    def unclaimed(self, home: str, since: float) -> set[str]:
        """The open trajectories that no other node has written to, or claimed, since then."""
        segments = self._list("open")
        ids = {name.partition(".")[0] for name in segments}
        ids -= {name.partition(".")[0] for name, modified in segments.items() if modified >= since}
        for name, modified in self._list("claims").items() if ids else ():
            if name != home and modified >= since and (claims := self._read(f"claims/{name}", _Claims)):
                ids.difference_update(claims.ids)
        return ids

    # Ended trajectories, and the stream

    def read_log(self, id: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._get(f"logs/{id}", start, length)

    def put_log(self, id: str, data: bytes, place: log.Listed) -> None:
        self._put(f"logs/{id}", data + log.encode(place))

    def is_listed(self, id: str) -> bool:
        data = self.read_log(id) or b""
        for record, _ in log.parse(data[data.rfind(b"\n", 0, -1) + 1 :], f"the trajectory {id}"):
            if isinstance(record, log.Listed) and (entry := self.entry(record.writer, record.entry)):
                return id in entry.ids or id in entry.workers
        return False

    def writers(self) -> list[str]:
        return sorted(self._list("writers"))

    def writer_of(self, home: str) -> str:
        """Its end is random, so that no cursor of a deleted job has a place in a later one of that name."""
        for writer in self.writers():
            if writer.startswith(home):
                return writer
        self._put(f"writers/{(writer := home + os.urandom(3).hex())}", _Object())
        return writer

    def entry(self, writer: str, number: int) -> Entry | None:
        return self._read(f"stream/{writer}.{number}", Entry)

    def put_entry(self, writer: str, number: int, entry: Entry) -> None:
        self._put(f"stream/{writer}.{number}", entry)

    def head(self, writer: str) -> tuple[int, Entry]:
        """How many entries a writer has, and the last."""

        def absent(number: int) -> bool:
            return not self._has(f"stream/{writer}.{number}")

        bound = next(n for n in (4**power - 1 for power in itertools.count()) if absent(n))
        count = bisect.bisect_left(range(bound), True, key=absent)
        return count, (self.entry(writer, count - 1) if count else None) or Entry()
