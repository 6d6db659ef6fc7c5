"""Thirty minutes and 10,000 sandboxes on three nodes, etcd and MinIO, each in a network namespace of its own.

32 callers play seeded episodes: containers that are written to, paused, forked and committed; keyed rollouts that are
replayed; VMs that are paused, evicted and forked; function calls. Every answer is compared with what the caller knows
that the sandbox must hold. A trainer follows the job's stream.

Every 15 to 30 s a node, a host, a peer, etcd or the origin is killed, frozen, unplugged or drained, alone or in pairs,
and then restored. A sandbox may be lost only if its own host or mount died, and a call may fail only during a fault.
The first host is spared, and its node and mount are watched for growth. At the end, with the nodes still running, no
record, log, cgroup or stray entry in etcd may remain; once they are stopped, no process, mount or loop device.

DSEC_SOAK_SEED chooses other episodes and faults. The faults are printed to stderr as they are dealt.
"""

import json
import os
import statistics
from collections.abc import Iterator

from dsec.spec import BackendName
from scripts import soak
from scripts.bench import Figure, _plots
from scripts.scratch import KVM_ANSWER
from scripts.soak.gauges import Trend

_MINUTES = 30
_SANDBOXES = 10_000
_FLAT = 1.15
_PROMISES = {
    "wrong": "Wrong bytes, or steps that ran twice",
    "lost": "Acknowledged operations or sandboxes lost, but for those running on a host that died",
    "hung": "Hangs",
    "unexplained": "Errors that no fault explains",
    "leaked": "Things left behind",
}


def _plot(trends: dict[tuple[str, str], Trend]) -> None:
    def line(seen: list[int], unit: float) -> _plots.Line:
        starts = range(0, len(seen), 15)
        return [at / 60 for at in starts], [statistics.median(seen[at : at + 15]) / unit for at in starts]

    panels = {
        label: {process: line(trends[process, gauge].readings, unit) for process in ("node", "mount")}
        for gauge, label, unit in (("memory", "private memory, MB", 1e6), ("descriptors", "descriptors", 1))
    }
    _plots.lines("soak", "minutes", panels)


def measure() -> Iterator[Figure]:
    kvm = KVM_ANSWER.exists() and json.loads(KVM_ANSWER.read_text())["problem"] is None
    vms: list[BackendName] = ["microvm", "fullvm"] if kvm else ["fullvm"]
    label = "" if kvm else ", emulated"
    outcome = soak.run(60 * _MINUTES, _SANDBOXES, vms, int(os.environ.get("DSEC_SOAK_SEED", "0")))
    witness, counts = outcome.witness, outcome.witness.counts
    made = ", ".join(f"{counts[backend]:,} {backend}" for backend in ["container", *vms])
    yield Figure(
        f"Sandboxes in {outcome.seconds / 60:.0f} minutes ({made}{label})",
        f"{outcome.sandboxes:,}, with {outcome.rollouts:,} rollouts, and {counts['function calls']:,} function calls",
        f"{witness.faults.total()} faults, which ended {counts['gone with their host']} episodes",
        f"{counts['refused']:,} of {counts['calls'] + counts['refused']:,} calls raised an error that passes",
        f"at least {_SANDBOXES:,} in {_MINUTES} minutes",
        outcome.sandboxes >= _SANDBOXES and outcome.seconds < 60 * (_MINUTES + 1.5),
    )
    for kind, what in _PROMISES.items():
        found = sum(broken.kind == kind for broken in witness.broken)
        yield Figure(what, str(found), "", "", "none", not found)
    for (process, gauge), trend in outcome.trends.items():
        early, late = (
            f"{n / 1e6:.0f} MB" if gauge == "memory" else f"{n:.0f}" for n in (trend.early, trend.late)
        )
        ratio = trend.late / trend.early
        what = f"The {gauge} of a {process} in the last fifth of the run"
        yield Figure(
            what, late, f"{early} in the second", f"{ratio:.2f}×", f"flat: at most {_FLAT}×", ratio <= _FLAT
        )
    _plot(outcome.trends)
