"""Mixed, seeded load on a real cluster while its parts are killed and restored. See scripts/bench/soak.py."""

import collections
import contextlib
import itertools
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import dsec
from dsec.spec import BackendName
from scripts.cluster import Cluster
from scripts.soak import faults
from scripts.soak.episodes import EVICT_SECONDS, JOB, Episode
from scripts.soak.gauges import Gauges, Trend, remains
from scripts.soak.subject import DATA, write_data
from scripts.soak.witness import HANG_SECONDS, Witness

_CALLERS = 32
_CALM_SECONDS = 15, 30
_REST_SECONDS = 200
"""Spares and the workers of function calls end by themselves."""

_SETTINGS = """emulate = true
[density]
memory = "4G"
evict_after = "{evict}s"
prewarm_window = "20s"
[cluster]
backends = {backends}
"""


@dataclass(frozen=True)
class Outcome:
    witness: Witness
    seconds: float
    sandboxes: int
    rollouts: int
    trends: dict[tuple[str, str], Trend]


class _Load:
    """Callers that play one episode after another, no faster than `rate` sandboxes a second."""

    def __init__(
        self, cluster: Cluster, witness: Witness, seed: int, vms: list[BackendName], rate: float
    ) -> None:
        self.finished: dict[str, float] = {}
        self.stop = threading.Event()
        self._witness, self._vms, self._rate = witness, vms, rate
        self._seeds = map(f"{seed}-{{}}".format, itertools.count())
        self._playing: dict[int, str] = {}
        self._began = time.monotonic()
        self._callers = [
            threading.Thread(target=self._call, args=[cluster, n], daemon=True) for n in range(_CALLERS)
        ]
        for caller in self._callers:
            caller.start()

    @property
    def sandboxes(self) -> int:
        return sum(self._witness.counts[backend] for backend in ["container", *self._vms])

    def _call(self, cluster: Cluster, n: int) -> None:
        first, dice = n % len(cluster.hosts), random.Random(n)
        with cluster.client(*cluster.hosts[first:], *cluster.hosts[:first]) as client:
            while not self.stop.wait(dice.random()):
                if self.sandboxes <= self._rate * (time.monotonic() - self._began):
                    self._playing[n] = seed = next(self._seeds)
                    Episode(client, self._witness, seed, self._vms, self.finished).play()

    def end(self) -> None:
        self.stop.set()
        deadline = time.monotonic() + HANG_SECONDS
        for n, caller in enumerate(self._callers):
            caller.join(deadline - time.monotonic())
            if caller.is_alive():
                self._witness.note("hung", f"episode {self._playing[n]}")


@contextlib.contextmanager
def _trainer(client: dsec.Client, witness: Witness, finished: dict[str, float]) -> Iterator[None]:
    """Reads the job's stream through all the faults. In the end it must have had each finished rollout once."""
    job, cursor = client.job(JOB), list[str | None]([None])
    delivered = collections.defaultdict[str | None, list[tuple[str | None, float | None]]](list)

    def read() -> None:
        for each in job.trajectories(after=cursor[0]):
            delivered[each.key].append((each.status, each.reward))
            cursor[0] = each.cursor

    def keep_reading() -> None:
        while not witness.attempt(read):
            time.sleep(0.5)

    (reader := threading.Thread(target=keep_reading, daemon=True)).start()
    yield
    job.close()
    reader.join(HANG_SECONDS)
    if reader.is_alive():
        witness.note("hung", "the job's stream")
    for key, reward in finished.items():
        if (got := delivered[key]) != [("finished", reward)]:
            witness.note(
                "wrong" if ("finished", reward) in got else "lost", f"the stream gave {got} for {key}"
            )


def _warm_up(client: dsec.Client, vms: list[BackendName]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        client.import_image(folder, DATA)
    for backend in vms:
        client.create("dsec/base", backend=backend, memory="256M").close()  # its template
    client.job(JOB).create("dsec/base", backend="container").close()


def _come_to_rest(cluster: Cluster, witness: Witness) -> None:
    deadline = time.monotonic() + _REST_SECONDS
    while (left := remains(cluster)) and time.monotonic() < deadline:
        time.sleep(1)
    for path in left:
        witness.note("leaked", path)
    with cluster.client() as client:
        for info in (box.info() for box in client.list()):
            witness.say(
                f"made at {time.strftime('%T', time.localtime(info.created))}, and still there: {info}"
            )
    for host in cluster.hosts:
        if "Traceback" in (log := host.log()):
            witness.note("unexplained", f"{host.name} logged: {log[log.index('Traceback') - 200 :][:4000]}")


def run(seconds: float, sandboxes: int, vms: list[BackendName], seed: int = 0) -> Outcome:
    """Goes on until both that time has passed and that many sandboxes have been made."""
    settings = _SETTINGS.format(evict=EVICT_SECONDS, backends=json.dumps(["container", *vms]))
    witness, dice = Witness(), random.Random(seed)
    with Cluster(3, settings=settings) as cluster, cluster.outside.entered(), cluster.client() as client:
        _warm_up(client, vms)
        began, gauges = time.monotonic(), Gauges(cluster.hosts[0])
        load = _Load(cluster, witness, seed, vms, 1.05 * sandboxes / seconds)
        threading.Thread(target=gauges.follow, args=[load.stop], daemon=True).start()
        with _trainer(client, witness, load.finished):
            try:
                for _ in faults.rounds(cluster, witness, dice):
                    time.sleep(dice.uniform(*_CALM_SECONDS))
                    witness.say(f"{load.sandboxes} sandboxes so far")
                    if time.monotonic() > began + seconds and load.sandboxes >= sandboxes:
                        break
            finally:
                took = time.monotonic() - began
                load.end()
        _come_to_rest(cluster, witness)
    return Outcome(witness, took, load.sandboxes, len(load.finished), gauges.trends())
