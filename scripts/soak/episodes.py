"""The load: what callers do with sandboxes, each episode drawn from its own seed."""

import contextlib
import functools
import random
import time
import traceback
from typing import Any

import dsec
from dsec.spec import BackendName
from scripts.soak.subject import DATA, Subject, expect
from scripts.soak.witness import Broken, Witness

JOB = "soak"
EVICT_SECONDS = 15

_CALLED = "def f(seed):\n    import random\n    return random.Random(seed).randbytes(64).hex()"


class Episode(contextlib.ExitStack):
    """`finished` gets the key and reward of each rollout whose `finish` has returned."""

    def __init__(
        self,
        client: dsec.Client,
        witness: Witness,
        seed: str,
        vms: list[BackendName],
        finished: dict[str, float],
    ) -> None:
        super().__init__()
        self._client, self._witness, self._seed, self._vms = client, witness, seed, vms
        self._finished = finished
        self._dice = random.Random(seed)
        self._nodes: set[str | None] = set()
        """Where its sandboxes are. None stands for anywhere."""

    def play(self) -> None:
        weights = {
            self._plain: 58,
            self._rollout: 15,
            self._group: 10,
            self._call: 15,
            self._commit: 1,
            self._vm: 1,
        }
        (kind,) = self._dice.choices([*weights], [*weights.values()])
        name, began = f"{kind.__name__[1:]} {self._seed}", time.monotonic()
        try:
            with self:
                kind()
        except dsec.SandboxLost as error:
            fatal = self._witness.fatal_since(began)
            if error.cause == "platform" and fatal and (None in self._nodes or fatal & self._nodes):
                self._witness.count("gone with their host")
            else:
                self._witness.note("lost", f"{name} on {self._nodes}: {error}")
        except Broken as error:
            self._witness.note(error.kind, f"{name} on {self._nodes}: {error}")
        except Exception:
            self._witness.note("unexplained", f"{name} on {self._nodes}: {traceback.format_exc(limit=-6)}")

    def _create(self, image: str = "dsec/base", **fields: Any) -> dsec.Sandbox:
        fields = {"backend": "container", "memory": "256M", "layers": [DATA]} | fields
        known, self._nodes = self._nodes, {None}
        box = self._own(self._witness.insist(lambda: self._client.create(image, **fields)))
        self._nodes = known | {self._witness.insist(box.info).node}
        return box

    def _own(self, box: dsec.Sandbox) -> dsec.Sandbox:
        self._witness.count(box.backend)
        self.callback(self._witness.insist, box.close)
        return box

    def _plain(self) -> None:
        subject = Subject(self._create(), self._witness)
        subject.live(self._dice, self._dice.randint(1, 3))
        if self._dice.random() < 0.1:
            self._witness.insist(subject.box.pause)
        subject.check()

    def _rollout(self) -> None:
        """A keyed script. Half of them are cut off, and run again from the top."""
        steps, reward = self._dice.randint(2, 5), self._dice.random()
        box = self._create(job=JOB, key=self._seed)
        if self._dice.random() < 0.5:
            Subject(box, self._witness, keyed=True).live(random.Random(reward), self._dice.randint(1, steps))
            first, box = box, self._create(job=JOB, key=self._seed)
            self._witness.count(box.backend, -1)
            expect("the sandbox of a key", box.id, first.id)
        subject = Subject(box, self._witness, keyed=True)
        subject.live(random.Random(reward), steps)
        subject.check()
        self._witness.insist(lambda: box.finish(reward))
        self._finished[self._seed] = reward

    def _forks(self, parent: Subject, count: int) -> list[Subject]:
        return [parent.twin(self._own(box)) for box in self._witness.insist(lambda: parent.box.fork(count))]

    def _group(self) -> None:
        parent = Subject(self._create(), self._witness)
        parent.live(self._dice, 2)
        family = [parent, *self._forks(parent, 3)]
        for subject in family:
            subject.live(self._dice, 1)
        for subject in family:
            subject.check()

    def _commit(self) -> None:
        parent = Subject(self._create(), self._witness)
        parent.live(self._dice, 3)
        image = self._witness.insist(lambda: parent.box.commit(f"soak/commit:{self._seed}"))
        parent.twin(self._create(image, layers=[])).check()

    def _vm(self) -> None:
        """What is only in its memory must outlast a pause, an eviction and a fork."""
        subject = Subject(self._create(backend=self._dice.choice(self._vms)), self._witness)
        self._nodes.add(None)  # it may move
        subject.run(f"echo {self._seed} > /dev/shm/memory")
        subject.live(self._dice, 3)
        family = [subject]
        if (way := self._dice.choice(["pause", "evict", "fork"])) == "fork":
            family += self._forks(subject, 1)
        else:
            self._witness.insist(subject.box.pause)
            time.sleep(EVICT_SECONDS + 10 if way == "evict" else 1)
            self._witness.count(f"woken when {self._witness.insist(subject.box.info).state}")
        for each in family:
            expect("a file in memory", each.run("cat /dev/shm/memory").decode(), f"{self._seed}\n")
            each.live(self._dice, 2)
            each.check()

    def _call(self) -> None:
        self._nodes.add(None)
        for seed in (self._dice.randrange(1 << 32) for _ in range(3)):
            value = self._witness.insist(functools.partial(self._client.call, _CALLED, "f", seed))
            expect("a function's value", value, random.Random(seed).randbytes(64).hex())
            self._witness.count("function calls")
