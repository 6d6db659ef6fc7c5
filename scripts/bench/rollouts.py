"""Trajectories and jobs, through the local node.

The cost of logging is `exec(["true"])` on a keyed container against one with no job, in turns, as medians.
Fast-forward counts the `create` too. The memory of a job is the PSS of all processes in its sandboxes' cgroups;
what the node and the mount grew by during the pause counts as not freed. Each VM has dirtied 50 MB.
"""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import dsec
from dsec.home import Home
from scripts.bench import Figure, _chaos, median_times
from scripts.bench._rivals import BASE, BIN
from scripts.scratch import leftovers, scratch_home


def measure(scale: float = 1) -> Iterator[Figure]:
    with scratch_home(prebuilt=True) as home, mock.patch.dict("os.environ", DSEC_HOME=str(home.path)):
        try:
            with dsec.Client() as client:
                yield _logging(client, round(1000 * scale))
                yield from _fast_forward(client.job("replay"), round(200 * scale))
                yield _pause(home, client.job("paused"), max(round(6 * scale), 2))
            yield _chaos_figure(home, round(100 * scale), round(20 * scale))
        finally:
            subprocess.run([BIN / "dsec-sched", "stop"], check=True)


def _logging(client: dsec.Client, rounds: int) -> Figure:
    with (
        client.create(BASE, backend="container", job="cost", key="k") as logged,
        client.create(BASE, backend="container") as plain,
    ):
        ours, base = median_times(lambda: logged.exec(["true"]), lambda: plain.exec(["true"]), rounds=rounds)
    return Figure(
        "A command's round trip, logged",
        f"{1000 * ours:.2f} ms",
        f"{1000 * base:.2f} ms, with no job",
        f"{ours / base - 1:+.0%}",
        "at most 30%",
        ours / base <= 1.3,
    )


def _fast_forward(job: dsec.Job, steps: int) -> Iterator[Figure]:
    def script() -> tuple[float, dsec.Sandbox]:
        start = time.perf_counter()
        box = job.create(BASE, key="k", backend="container")
        for step in range(steps):
            assert box.exec("sleep 0.1; echo x >> /f; wc -l < /f").text == f"{step + 1}\n"
        return time.perf_counter() - start, box

    def figure(what: str, seconds: float) -> Figure:
        return Figure(
            f"Fast-forward through {steps} steps of 100 ms, {what}",
            f"{1000 * seconds:.0f} ms",
            f"{live:.1f} s, running them",
            f"{live / seconds:.0f}× as fast",
            "at least 50×",
            live / seconds >= 50,
        )

    live, _ = script()
    seconds, box = script()
    yield figure("in a live sandbox", seconds)
    box.finish()
    yield figure("once finished", script()[0])


def _pss(pids: set[str]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
    return total


def _pause(home: Home, job: dsec.Job, count: int) -> Figure:
    def memory() -> tuple[int, int]:
        tops = [top for each in ("", "*/") for top in Path("/sys/fs/cgroup").glob(f"{each}{home.cgroup}")]
        inside = {
            pid for top in tops for file in top.glob("*/**/cgroup.procs") for pid in file.read_text().split()
        }
        others = {line.split()[1] for line in leftovers(home) if line.startswith("process")}
        return _pss(inside), _pss(others - inside)

    boxes = job.create_many([dsec.Spec(BASE, isolation="vm", memory="512M")] * count)
    for box in boxes:
        assert box.exec("head -c 50000000 /dev/urandom > /dev/shm/dirty").exit_code == 0
    info = boxes[0].info()
    held, daemons = memory()
    job.pause()
    left, grown = memory()
    kept = left + max(grown - daemons, 0)
    job.resume()
    assert all(box.stat("/dev/shm/dirty").size == 50_000_000 for box in boxes)
    job.close()
    return Figure(
        f"Memory of a paused job of {count} VMs ({info.backend}{', emulated' if info.notice else ''})",
        f"{kept >> 20} MiB",
        f"{held >> 20} MiB, running",
        f"{1 - kept / held:.1%} freed",
        "at least 95%",
        kept <= 0.05 * held,
    )


def _chaos_figure(home: Home, rollouts: int, kills: int) -> Figure:
    verdict = _chaos.run(home, "chaos", rollouts, 20, kills)
    dealt = ", ".join(f"the {victim} {times}×" for victim, times in sorted(verdict.kills.items()))
    return Figure(
        f"{rollouts} rollouts of 20 steps that append to a file, killing {dealt}",
        f"{verdict.exactly_once} ran each step once; {verdict.delivered_once} were delivered whole and once",
        f"{rollouts} rollouts",
        f"{min(verdict.exactly_once, verdict.delivered_once) / rollouts:.0%}",
        "all",
        (verdict.exactly_once, verdict.delivered_once, verdict.strays) == (rollouts, rollouts, 0),
    )
