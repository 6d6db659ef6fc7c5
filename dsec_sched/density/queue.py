"""The creates that wait for room. Jobs take turns, so a job of thousands does not hold up a job of one."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from dsec_sched.density.tenants import Claim


class FairQueue:
    def __init__(self) -> None:
        self._jobs = OrderedDict[Hashable, OrderedDict[Claim, None]]()
        self._all = OrderedDict[Claim, None]()

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Claim]:
        """Oldest first."""
        return iter(self._all)

    def heads(self) -> Iterator[Claim]:
        """The first of each job, in the order of their turns."""
        return (next(iter(claims)) for claims in self._jobs.values())

    def add(self, claim: Claim) -> None:
        self._jobs.setdefault(claim.tenant.job, OrderedDict())[claim] = self._all[claim] = None

    def remove(self, claim: Claim, *, served: bool = False) -> None:
        job = claim.tenant.job
        del self._all[claim], self._jobs[job][claim]
        if not self._jobs[job]:
            del self._jobs[job]
        elif served:
            self._jobs.move_to_end(job)

    def surplus(self) -> Claim:
        """Who must leave a queue that is too long: the last of the job that holds most of it."""
        newest = self._jobs[next(reversed(self._all)).tenant.job]
        longest = max(newest, *self._jobs.values(), key=len)
        return next(reversed(longest))
