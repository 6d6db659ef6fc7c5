"""Sandboxes that are started before anyone asks. Starting one also makes its template, and fetches its trace.

A spare has no record in the node's state, so the next node sweeps it away. Nothing of a caller's has been in it.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable

import trio

from dsec.errors import Error, NoCapacity
from dsec.spec import Spec
from dsec_fs.store import Progress, Store
from dsec_fs.store.reach import Reach
from dsec_sched.density.forecast import Demand, share_out
from dsec_sched.density.steward import Steward, terms
from dsec_sched.faults import log, logged
from dsec_vmm.host import Host
from dsec_vmm.sandbox import Sandbox

_PERSONAL = dict.fromkeys(
    ("env", "user", "workdir", "entrypoint", "command", "ttl", "idle_timeout", "job", "key", "labels")
)
"""The fields of a spec that can be given to a sandbox that already runs. All others make its shape."""
_MOST_SHAPES = 4096
_LULL_SECONDS = 0.3
"""Spares are made only this long after the last create, which they would otherwise slow."""
_RETRY_SECONDS = 30


@dataclasses.dataclass(eq=False)
class _Shelf:
    project: str
    shape: Spec
    demand: Demand
    ready: list[Sandbox] = dataclasses.field(default_factory=list)
    making: int = 0
    failed_at: float = float("-inf")


def _shares(wishes: dict[_Shelf, int], most: int) -> dict[_Shelf, int]:
    """Between projects first, so that one gains nothing by having many shapes."""
    projects = collections.defaultdict[str, dict[_Shelf, int]](dict)
    for shelf, count in wishes.items():
        projects[shelf.project][shelf] = count
    totals = share_out({name: sum(own.values()) for name, own in projects.items()}, most)
    return {shelf: n for name, own in projects.items() for shelf, n in share_out(own, totals[name]).items()}


class Spares:
    def __init__(self, steward: Steward, host: Host, nursery: trio.Nursery) -> None:
        self._steward, self._books, self._host, self._nursery = steward, steward.books, host, nursery
        self._settings = steward.books.settings
        self._shelves: dict[Hashable, _Shelf] = {}
        self._stocked: set[_Shelf] = set()
        """Those that have spares, or should. Most shapes are asked for too seldom."""
        self._asked_at = float("-inf")
        self._stirred, self._settled = trio.Event(), trio.Event()
        nursery.start_soon(self._keep_stocked)

    async def start(self, spec: Spec, images: Store, progress: Progress, *, queue: bool) -> Sandbox:
        """A spare that is just what a new sandbox would be, or else a new one."""
        self._steward.check_fits(spec.memory, spec.cpus)
        shelf, self._asked_at = self._shelf(images.project, spec), trio.current_time()
        shelf.demand.note(spec.job, self._asked_at)
        if shelf not in self._stocked and self._settings.prewarm and shelf.demand.expected(self._asked_at):
            self._stocked.add(shelf)
            self._stirred.set()
        try:
            sandbox = await self._take(shelf, spec, images, progress) if shelf.ready else None
            self._steward.metrics.prewarmed.labels("hit" if sandbox else "miss").inc()
            with terms(queue=queue):
                return sandbox or await self._host.start(spec, progress=progress, images=images)
        finally:
            self._asked_at = trio.current_time()
            shelf.demand.note_end(self._asked_at)

    async def expect(
        self, spec: Spec, images: Store, progress: Progress, *, count: int, within: float, wait: bool
    ) -> int:
        """Takes a job's hint. Gives the number that are ready; with `wait`, once no more will be."""
        self._steward.check_fits(spec.memory, spec.cpus)
        await self._host.resolve(spec, images, progress)
        shelf = self._shelf(images.project, spec)
        shelf.demand.hint(spec.job, count, trio.current_time() + within)
        shelf.failed_at = float("-inf")
        self._settled = settled = trio.Event() if self._settled.is_set() else self._settled
        self._stocked.add(shelf)
        self._stirred.set()
        if wait:
            await settled.wait()
        return len(self._live(shelf))

    def _shelf(self, project: str, spec: Spec) -> _Shelf:
        key = project, repr([value for name, value in vars(spec).items() if name not in _PERSONAL])
        if (shelf := self._shelves.pop(key, None)) is None:
            shape = dataclasses.replace(spec, **_PERSONAL)  # type: ignore[arg-type]
            shelf = _Shelf(project, shape, Demand(self._settings.prewarm_window))
        self._shelves[key] = shelf  # last, as the most recently used
        if len(self._shelves) > _MOST_SHAPES:
            self._shelves.pop(next(iter(self._shelves))).demand = Demand(0)
        return shelf

    def _is_spare(self, sandbox: Sandbox) -> bool:
        lodger = self._steward.lodgers.get(sandbox.id)
        return bool(lodger and lodger.tenant.spare and not sandbox.lost)

    def _live(self, shelf: _Shelf) -> list[Sandbox]:
        """The ladder drops spares, and tells nobody."""
        for sandbox in shelf.ready:
            if sandbox.lost:
                self._discard(sandbox)
        shelf.ready[:] = filter(self._is_spare, shelf.ready)
        return shelf.ready

    async def _take(self, shelf: _Shelf, spec: Spec, images: Store, progress: Progress) -> Sandbox | None:
        current = await self._host.resolve(spec, images, progress)
        while shelf.ready:
            sandbox = shelf.ready.pop()
            if not self._is_spare(sandbox) or (sandbox.plan.config, sandbox.plan.layers) != current:
                self._discard(sandbox)
                continue
            self._steward.hand_over(sandbox.id, spec.job)
            try:
                with self._steward.using(sandbox.id):
                    await sandbox.reassign(spec)
            except BaseException as error:
                self._discard(sandbox)
                if isinstance(error, Error):
                    return None
                raise
            return sandbox
        return None

    def _discard(self, sandbox: Sandbox) -> None:
        async def close() -> None:
            with logged(f"close the spare {sandbox.id}"):
                await sandbox.close()

        self._nursery.start_soon(close)

    async def _keep_stocked(self) -> None:
        while True:
            self._stirred = trio.Event()
            with logged("plan the spares"):
                self._restock(trio.current_time())
            with trio.move_on_after(_LULL_SECONDS if self._stocked else math.inf):
                await self._stirred.wait()

    def _restock(self, now: float) -> None:
        wishes = {shelf: shelf.demand.expected(now) for shelf in self._stocked}
        self._stocked = {shelf for shelf, n in wishes.items() if n or shelf.ready or shelf.making}
        shares = _shares(wishes, self._settings.prewarm)
        making, lacking = sum(shelf.making for shelf in wishes), False
        for shelf in sorted(wishes, key=lambda shelf: len(shelf.ready)):
            ready, share = self._live(shelf), shares.get(shelf, 0)
            while len(ready) > share and now >= self._asked_at + _LULL_SECONDS:
                self._discard(ready.pop(0))
            if now < shelf.failed_at + _RETRY_SECONDS or not self._has_room():
                continue
            lacking |= len(ready) < share
            while (
                len(ready) + shelf.making < share
                and making < self._books.cores
                and now >= self._asked_at + _LULL_SECONDS
            ):
                making, shelf.making = making + 1, shelf.making + 1
                self._nursery.start_soon(self._make, shelf)
        if not (making or lacking):
            self._settled.set()

    def _has_room(self) -> bool:
        books = self._books
        calm = books.can_save and books.can_evict and not books.waiting
        return calm and books.granted < books.budget * 3 // 4 and books.held < books.budget // 2

    async def _make(self, shelf: _Shelf) -> None:
        images = self._host.store.of(shelf.project, Reach())
        try:
            with terms(queue=False, spare=True):
                shelf.ready.append(await self._host.start(shelf.shape, images=images))
        except Exception as error:
            shelf.failed_at = trio.current_time()
            if not isinstance(error, NoCapacity):
                log.warning("could not pre-warm %r: %s", shelf.shape.image, error)
        finally:
            shelf.making -= 1
            self._stirred.set()
