"""What a token and TLS cost, against the same node's unix socket, and what a noisy sandbox costs its neighbour.

Everything is on loopback, so the figures are the processor's and not a network's.
"""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import trustme

import dsec
from scripts.bench import Figure, median_times
from scripts.bench._rivals import BASE, BIN
from scripts.scratch import scratch_home

_FILE = 64 << 20
_DRIP = "import os\nwhile True: os.write(1, b'x'); os.sched_yield()"


def measure() -> Iterator[Figure]:
    with _clients() as (local, remote), remote.create(BASE, backend="container") as far:
        near, data = local.get(far.id), os.urandom(_FILE)
        near.write_file("/data", data)
        for what, rounds, act in (
            ('`exec(["true"])`', 300, lambda box: box.exec(["true"])),
            (f"Write {_FILE >> 20} MiB", 5, lambda box: box.write_file("/data", data)),
            (f"Read {_FILE >> 20} MiB", 5, lambda box: box.read_file("/data")),
        ):
            times = median_times(functools.partial(act, far), functools.partial(act, near), rounds=rounds)
            yield _figure(f"{what} with a token, over TLS", times, "on the unix socket")

        (quiet,) = median_times(lambda: near.exec(["true"]), rounds=300)
        with ThreadPoolExecutor(1) as thread, local.create(BASE, backend="container") as noisy:
            thread.submit(noisy.exec, ["python3", "-c", _DRIP], max_output="100M")
            (beside,) = median_times(lambda: near.exec(["true"]), rounds=1000)
        yield _figure('`exec(["true"])` beside a sandbox that prints byte by byte', [beside, quiet], "alone")


def _figure(what: str, taken: list[float], how: str) -> Figure:
    ours, baseline = taken
    times = f"{1000 * ours:.2f} ms", f"{1000 * baseline:.2f} ms, {how}"
    return Figure(what, *times, f"{ours / baseline:.2f}× the time", "none", met=True)


@contextlib.contextmanager
def _clients() -> Iterator[tuple[dsec.Client, dsec.Client]]:
    with scratch_home(prebuilt=True) as home, mock.patch.dict(os.environ, DSEC_HOME=str(home.path)):
        authority, ca = trustme.CA(), home.path / "ca.pem"
        authority.cert_pem.write_to_path(str(ca))
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            f"{home.path}/node.pem"
        )
        (home.path / "node.toml").write_text('listen = "127.0.0.1:0"\n[access]\ntls_cert = "node.pem"\n')
        token = subprocess.check_output([BIN / "dsec-sched", "token", "create", "bench"], text=True)
        try:
            with dsec.Client() as local:
                local.list()
                [url] = re.findall(r"https://\S+", (home.path / "node/node.log").read_text())
                with dsec.Client(url, token=token, ca=ca) as remote:
                    yield local, remote
        finally:
            subprocess.run([BIN / "dsec-sched", "stop"], check=True)
