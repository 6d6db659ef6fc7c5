"""A sandbox, beside what it must hold. Each step changes both, or compares them."""

import functools
import hashlib
import random
import time
from pathlib import Path

import dsec
from scripts.soak.witness import Broken, Witness

DATA = "soak/data"
"""A layer of random files, so that the mounts always have something to fetch."""

_FILES = 512


def _datum(number: int) -> bytes:
    return random.Random(number).randbytes(1024 * (1 + number))


@functools.cache
def _digest(number: int) -> str:
    return hashlib.md5(_datum(number)).hexdigest()


def write_data(root: Path) -> None:
    (root / "data").mkdir()
    for number in range(_FILES):
        (root / "data" / str(number)).write_bytes(_datum(number))


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise Broken("wrong", f"{what}: {got!r:.200} in place of {wanted!r:.200}")


class Subject:
    def __init__(self, box: dsec.Sandbox, witness: Witness, *, keyed: bool = False) -> None:
        self.box, self._witness, self._keyed = box, witness, keyed
        self._lines: list[str] = []
        self._doubtful: set[str] = set()
        """Lines whose command got no answer. They may have been appended, but not twice."""
        self._files: dict[str, bytes] = {}
        self._shell: dsec.Shell | None = None
        self._variable = ""

    def twin(self, box: dsec.Sandbox) -> "Subject":
        """For a sandbox that must have the same files."""
        twin = Subject(box, self._witness)
        twin._lines, twin._doubtful, twin._files = [*self._lines], {*self._doubtful}, {**self._files}
        return twin

    def live(self, dice: random.Random, steps: int) -> None:
        choices = self._append, self._append, self._write, self._read_image, self._use_shell
        for _ in range(steps):
            dice.choice(choices)(dice)
            time.sleep(dice.expovariate(4))  # the model thinks

    def run(self, command: str) -> bytes:
        """For a command that may be repeated."""
        result = self._witness.insist(lambda: self.box.exec(command))
        expect(command, (result.exit_code, result.stderr), (0, b""))
        return result.stdout

    def check(self) -> None:
        if self._lines:
            self._check_ledger(self._witness.insist(lambda: self.box.read_file("/ledger")).decode())
        for path, data in self._files.items():
            expect(path, self._witness.insist(functools.partial(self.box.read_file, path)), data)

    def _check_ledger(self, text: str) -> None:
        found = text.split()
        if missing := set(self._lines).difference(found):
            raise Broken("lost", f"the ledger lacks {sorted(missing)}")
        expect("lines that ran twice", len(found) - len(set(found)), 0)
        expect("the ledger", [line for line in found if line not in self._doubtful], self._lines)

    def _append(self, dice: random.Random) -> None:
        line = dice.randbytes(6).hex()
        step = functools.partial(
            self.box.exec, f"echo {line} >> /ledger; sleep 0.{dice.randrange(3)}; cat /ledger"
        )
        # A keyed step that is asked for again is the same step. Any other would run twice.
        if answer := [self._witness.insist(step)] if self._keyed else self._witness.attempt(step):
            self._lines.append(line)
            expect("an exit code", (answer[0].exit_code, answer[0].stderr), (0, b""))
            self._check_ledger(answer[0].text)
        else:
            self._doubtful.add(line)

    def _write(self, dice: random.Random) -> None:
        path, data = f"/work/{dice.randrange(3)}", dice.randbytes(dice.choice([0, 100, 10_000, 300_000]))
        self._witness.insist(lambda: self.box.write_file(path, data))
        self._files[path] = data

    def _read_image(self, dice: random.Random) -> None:
        number = dice.randrange(_FILES)
        expect(f"/data/{number}", self.run(f"md5sum /data/{number}").split()[0].decode(), _digest(number))

    def _use_shell(self, dice: random.Random) -> None:
        shell = self._shell = self._shell or self._witness.insist(self.box.shell)
        before, after = self._variable, dice.randbytes(6).hex()
        result = self._witness.insist(lambda: shell.run(f'v{after}={after}; printf %s "$v{before}"'))
        expect("a shell's variable", result.text, before)
        self._variable = after
