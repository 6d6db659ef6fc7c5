"""One node starts a container from S3 (MinIO) over a link shaped to 1 Gbit/s, and imports some of Python.

The time runs from asking an open host for the container until the command's result. Each cold run has a new
mount and an empty cache. "Wholly local" is the first start after `dsec-fs warm`, on a new mount too; it still
resolves the name in S3, with no added delay.

The sequential figure counts compressed bytes, since those are what the link carries.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator

from scripts.bench import Figure
from scripts.bench._site import IMAGE, LINK_BYTES, Site
from scripts.mounts import DSEC_FS, read_through
from scripts.networks import Machine, Proxy

_ROUNDS = 5


def measure() -> Iterator[Figure]:
    with Site() as site:
        node = site.add()
        far = site.enter_context(Proxy(site.origin, site.s3.port, delay=0.01))
        first = _start(site, node)
        rounds = [
            (_start(site, node, warm=True), _start(site, node), _start(site, node, far.port))
            for _ in range(_ROUNDS)
        ]
        local, near, distant = map(statistics.median, zip(*rounds, strict=True))
        for what, seconds, most in (
            ("The first start anywhere, with no trace", first, None),
            ("With a trace", near, 1.5),
            ("With a trace, and 10 ms added to each origin request", distant, 2),
        ):
            yield Figure(
                f"{what}, against the image wholly local",
                f"{seconds * 1000:.0f} ms",
                f"{local * 1000:.0f} ms",
                f"{seconds / local:.2f}×",
                f"at most {most}×" if most else "",
                not most or seconds / local <= most,
            )

        rate, plain = statistics.median_low(_sequential(site, node) for _ in range(3))
        yield Figure(
            "Cold sequential read of the whole image, against the link",
            f"{rate / 1e6:.0f} MB/s ({plain / 1e6:.0f} MB/s plain)",
            f"{LINK_BYTES / 1e6:.0f} MB/s",
            f"{rate / LINK_BYTES:.0%}",
            "at least 80%",
            rate / LINK_BYTES >= 0.8,
        )


def _start(site: Site, node: Machine, port: int | None = None, *, warm: bool = False) -> float:
    with site.mount(node, port=port) as mount, site.starter(node, mount, port) as starter:
        if warm:
            subprocess.run([DSEC_FS, "warm", IMAGE, "--mount", mount.path], check=True, capture_output=True)
            for path in mount.home.path.glob("cache/*/*/*"):  # else a start would wait for them to be written
                with open(path, "rb") as file:
                    os.fdatasync(file.fileno())
        return starter.run()


def _sequential(site: Site, node: Machine) -> tuple[float, float]:
    with site.mount(node) as mount:
        start = time.perf_counter()
        read_through(mount.blob(site.blob))
        seconds = time.perf_counter() - start
        return mount.stats()["origin_bytes"] / seconds, site.blob.size / seconds
