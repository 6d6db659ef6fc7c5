"""The side of a create on the member that was chosen. `placing.py` is the other.

A create that is tried again, through whichever node, first surveys all members with a higher ballot. Each says
which of its sandboxes it has or is making, and from then on refuses orders and withdrawals with a lower one.
So an earlier attempt is either found or can no longer succeed.
"""

import collections
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Mapping, Sequence

import trio

from dsec.errors import BackendUnavailable, Error, NoCapacity, Unreachable
from dsec_fs.store import Progress
from dsec_sched.access.quotas import OverQuota
from dsec_sched.cluster.base import MakeHere
from dsec_sched.cluster.deeds import key_path
from dsec_sched.cluster.etcd import EtcdDown
from dsec_sched.cluster.keeper import Keeper
from dsec_sched.cluster.lease import Lease
from dsec_sched.cluster.messages import Made, Make, Tickets
from dsec_sched.cluster.moves import Moves, image_name
from dsec_sched.cluster.roster import Roster
from dsec_sched.cluster.shares import Shares
from dsec_sched.cluster.turns import Turns
from dsec_sched.operations import KEY_SECONDS
from dsec_sched.reports import Starts
from dsec_sched.sandboxes import Sandboxes
from dsec_vmm.patience import patient

_HEIRS_SECONDS = 10


class _TakenForDead(Unreachable):
    pass


class Promises:
    """The highest ballot that has been heard for each operation. Pure."""

    def __init__(self) -> None:
        self._heard = collections.OrderedDict[str, tuple[int, float]]()

    def highest(self, operation: str) -> int:
        return self._heard.get(operation, (0, 0))[0]

    def make(self, operation: str, ballot: int, now: float) -> None:
        self._heard[operation] = max(ballot, self.highest(operation)), now
        self._heard.move_to_end(operation)
        while next(iter(self._heard.values()))[1] < now - KEY_SECONDS:
            self._heard.popitem(last=False)


class Making:
    def __init__(
        self,
        roster: Roster,
        lease: Lease,
        keeper: Keeper,
        moves: Moves,
        shares: Shares,
        sandboxes: Sandboxes,
        make_here: MakeHere,
    ) -> None:
        self.starts, self.promises = Starts(), Promises()
        self._roster, self._lease, self._keeper, self._moves = roster, lease, keeper, moves
        self._shares, self._sandboxes, self._make_here = shares, sandboxes, make_here
        self.under_way: dict[str, list[trio.CancelScope]] = {}
        self._keys = Turns()
        self._obituary = f"{roster.me} has been taken for dead"
        self._mourned: dict[tuple[str, int], float] = {}

    def _has(self, ticket: str) -> bool:
        return ticket in self.under_way or self._sandboxes.named(ticket) is not None

    def survey(self, request: Tickets) -> Tickets:
        self.promises.make(request.operation, request.ballot, trio.current_time())
        found = list(filter(self._has, request.tickets))
        return Tickets(request.operation, self.promises.highest(request.operation), found)

    async def wait_for_heirs(self) -> bool:
        """Until the dead members' evicted sandboxes are with the living. Returns whether that took any time.

        One that cannot move holds things up only at first.
        """
        waited = False
        for seat in list(self._roster.seats.values()):
            while (
                self._lease.held
                and self._roster.is_dead(seat.name)
                and not self._moves.is_wound_up(seat.name)
            ):
                since = self._mourned.setdefault((seat.name, seat.life), now := trio.current_time())
                if now - since > patient(_HEIRS_SECONDS):
                    break
                waited = True
                await self._roster.wait_changed(0.1)
        return waited

    async def withdraw(self, request: Tickets) -> None:
        if self.promises.highest(request.operation) > request.ballot + 1:
            return
        self.promises.make(request.operation, request.ballot + 1, trio.current_time())
        for ticket in request.tickets:
            for scope in self.under_way.get(ticket, ()):
                scope.cancel()
        await self._sandboxes.withdraw(*request.tickets)

    async def make(self, request: Make, progress: Progress) -> Made:
        order, spec = request.order, request.order.spec
        if spec.key is None and self.promises.highest(request.operation) > request.ballot:
            raise Unreachable("this create was cancelled, or has been tried again through another node")
        if request.life < (life := self._lease.seat.life) or self._lease.seat.dead:
            return Made(reason=self._obituary)
        known = self._has(order.ticket) or (
            spec.key and self._sandboxes.named((order.project, spec.job, spec.key))
        )
        draining = (seat := self._roster.seats.get(self._roster.me)) and seat.draining
        began, scopes = time.time(), self.under_way.setdefault(order.ticket, [])
        scopes.append(scope := trio.CancelScope())
        try:
            with scope:
                async with self._claiming(
                    order.project, spec.job, [spec.key] if spec.key else []
                ) as elsewhere:
                    if elsewhere:
                        return Made(refusal="key")
                    if draining and not known:
                        return Made(reason=f"{self._roster.me} is draining")
                    confirm = functools.partial(self._confirm, life, spec.key)
                    info = await self._make_here(order, progress, confirm)
        except _TakenForDead:
            return Made(reason=self._obituary)
        except (NoCapacity, BackendUnavailable) as error:
            await self._shares.give_back(order.project, scarce=isinstance(error, OverQuota))
            if isinstance(error, OverQuota):
                raise
            return Made(refusal="full" if isinstance(error, NoCapacity) else "unfit", reason=str(error))
        finally:
            scopes.remove(scope)
            if not scopes:
                del self.under_way[order.ticket]
        if not await self._lease.may_live(life) or scope.cancel_called:
            await self._sandboxes.withdraw(order.ticket)
            if scope.cancel_called:
                raise Error("the operation was cancelled")
            return Made(reason=self._obituary)
        if info.created >= began and not order.queue:
            image = image_name(order.project, spec.image, spec.layers)
            self.starts.note(image, time.time() - began, trio.current_time())
        return Made(info)

    @contextlib.asynccontextmanager
    async def forking(
        self, project: str, job: str | None, wanted: Mapping[str, str | None]
    ) -> AsyncIterator[dict[str, str]]:
        """As `_claiming`, for a key by ticket. The copies that the block makes are confirmed, or discarded."""
        life, named = self._lease.seat.life, self._sandboxes.named
        async with self._claiming(project, job, [key for key in wanted.values() if key]) as elsewhere:
            unused = [ticket for ticket in wanted if not named(ticket)]
            yield elsewhere
            made = {id: wanted[ticket] for ticket in unused if (id := named(ticket))}
            with trio.CancelScope(shield=True):  # or a cancel would leave copies that have no trajectory
                try:
                    for id, key in made.items():
                        await self._confirm(life, key, id)
                except Error:
                    await self._sandboxes.discard(*made)
                    raise

    async def _confirm(self, life: int, key: str | None, id: str) -> None:
        """A dead member's key is free again unless its heirs find a deed. So that is written within this life."""
        if key and await self._lease.may_live(life):
            await self._keeper.settle(id, fresh=True)
        if not await self._lease.may_live(life):
            raise _TakenForDead(self._obituary)
        if key:
            self._keeper.check()

    async def holder_of(self, path: str) -> tuple[str | None, int]:
        """The member that has a key. A dead one keeps it until its deeds have changed hands."""
        name, revision = await self._keeper.deeds.read_key(path)
        if name and name != self._roster.me and self._moves.is_wound_up(name):
            again = await self._keeper.deeds.read_key(path)  # the first may be from before that
            known = name in self._roster.seats
            return (None, revision) if known and again == (name, revision) else again
        return name, revision

    @contextlib.asynccontextmanager
    async def _claiming(
        self, project: str, job: str | None, keys: Sequence[str]
    ) -> AsyncIterator[dict[str, str]]:
        """Gives the keys that other members have. The rest are this one's, for good if the block uses them."""
        elsewhere, deeds = {}, self._keeper.deeds
        async with contextlib.AsyncExitStack() as stack:
            for key in sorted(keys):
                await stack.enter_async_context(self._keys.take(path := key_path(project, job, key)))
                holder, revision = None, 0
                while holder in (None, self._roster.me):
                    if revision := await deeds.write_key(path, revision, self._roster.me):
                        stack.push_async_callback(self._conclude, (project, job, key), path, revision)
                        break
                    holder, revision = await self.holder_of(path)
                else:
                    assert holder
                    elsewhere[key] = holder
            yield elsewhere

    async def _conclude(self, name: tuple[str, str | None, str], path: str, revision: int) -> None:
        with trio.CancelScope(shield=True), contextlib.suppress(EtcdDown):
            if id := self._sandboxes.named(name):
                held = self._keeper.held.get(id)
                await self._keeper.settle(id, fresh=not held or held.revision < revision)
            else:
                await self._keeper.deeds.delete_key(path, revision)
