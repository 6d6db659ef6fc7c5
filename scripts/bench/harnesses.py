"""Harbor and Inspect on containers, each as its users run it, with no model to wait for.

Harbor runs the oracle agent on the tests' three tasks, all trials at once, from a store that has none of their
builds. In the Inspect eval each sample is given a file and runs one Python command on it, at Inspect's own
concurrency. `local` runs that command with /usr/bin/python3 of the host. Inspect's import is not in the figure.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.bench import Figure
from scripts.harnesses import PREFIX, PYTHON, TASKS, environment, node_outside

_TARGET = 2


def measure(attempts: int = 11, samples: int = 100, rounds: int = 3) -> Iterator[Figure]:
    with node_outside(), tempfile.TemporaryDirectory() as folder:
        yield _inspect(Path(folder), samples, rounds)
        yield _harbor(Path(folder), attempts)


def _harbor(folder: Path, attempts: int) -> Figure:
    trials = attempts * len(list(TASKS.iterdir()))
    options = ["--env", "dsec.integrations.harbor:DsecEnvironment", "--agent", "oracle", "--quiet", "--yes"]
    command = [f"{PREFIX}/bin/harbor", "run", "-p", str(TASKS), "-k", str(attempts), "-n", str(trials)]
    start = time.perf_counter()
    subprocess.run([*command, *options], env=environment(folder), cwd=folder, capture_output=True, check=True)
    seconds = time.perf_counter() - start
    results = [json.loads(file.read_text()) for file in folder.glob("jobs/*/*/result.json")]
    right = sum(
        each["reward_valid"] and each["verifier_result"]["rewards"]["reward"] == 1 for each in results
    )
    return Figure(
        f"{trials} Harbor trials at once",
        f"{right} right, in {seconds:.1f} s",
        "none",
        f"{right / trials:.0%} right",
        "32 at once, all right",
        right == trials >= 32,
    )


def _inspect(folder: Path, samples: int, rounds: int) -> Figure:
    command = [str(PYTHON), "-m", "scripts.bench._inspect_eval", str(samples), str(rounds)]
    env = environment(folder) | {"PATH": "/usr/bin:/bin"}
    ours, theirs = map(float, subprocess.check_output(command, env=env, cwd=folder).split()[-2:])
    return Figure(
        f"An Inspect eval of {samples} short samples",
        f"{ours:.1f} s",
        f"{theirs:.1f} s, on `local`",
        f"{ours / theirs:.2f}× the time",
        f"at most {_TARGET}×",
        ours / theirs <= _TARGET,
    )
