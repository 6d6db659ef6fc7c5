"""A FnCall through the SDK, against starting Python.

The call is `client.call` of a function that imports json, on a warm pool of `dsec/base`, through a node on a unix
socket. The baseline is `/usr/bin/python3 -c 'import json'` of that same image, started over and over by a shell
loop inside a running container. The host's Python is not used, since shims and site hooks can slow its start.

The two take turns in batches. Within a batch the calls come back to back, so the clean-up after one and the fork
for the next are in the figure. Each figure is the median of the batches' means.
"""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dsec
from scripts.bench import Figure, median_times
from scripts.scratch import scratch_home

_SOURCE = "import json\ndef f(x): return json.dumps(x + 1)"
_BATCH = 20
_CALLERS = 8
_TARGET = 3


def measure() -> Iterator[Figure]:
    with scratch_home(prebuilt=True) as home, mock.patch.dict("os.environ", DSEC_HOME=str(home.path)):
        try:
            with (
                dsec.Client() as client,
                client.create("dsec/base", backend="container", cpus=_CALLERS) as box,
            ):
                yield from _compare(client, box)
        finally:
            subprocess.run(
                [sys.executable, "-c", "from dsec_sched.cli import main; main()", "stop"], check=True
            )


def _compare(client: dsec.Client, box: dsec.Sandbox) -> Iterator[Figure]:
    def call(_caller: int) -> None:
        for number in range(_BATCH):
            assert client.call(_SOURCE, "f", number) == str(number + 1)

    def start_python(_caller: int) -> None:
        loop = f"for i in {{1..{_BATCH}}}; do /usr/bin/python3 -c 'import json' || exit; done"
        assert box.exec(loop).exit_code == 0

    def figure(what: str, callers: int, rounds: int, target: int | None) -> Figure:
        with ThreadPoolExecutor(callers) as threads:
            contenders = [
                lambda: list(threads.map(call, range(callers))),
                lambda: list(threads.map(start_python, range(callers))),
            ]
            median_times(*contenders, rounds=1)  # warms the pool and the page cache
            ours, theirs = (
                1000 * taken / callers / _BATCH for taken in median_times(*contenders, rounds=rounds)
            )
        return Figure(
            what,
            f"{ours:.2f} ms",
            f"{theirs:.2f} ms, the image's `python3 -c 'import json'`",
            f"{theirs / ours:.1f}× as fast",
            f"at least {target}×" if target else "none",
            theirs / ours >= (target or 0),
        )

    yield figure("A FnCall through the SDK, back to back", 1, 21, _TARGET)
    yield figure(f"Wall time a FnCall, with {_CALLERS} callers at once", _CALLERS, 3, None)
