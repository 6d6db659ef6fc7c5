"""What every fixture holds. Those that are written cannot follow a change, so add here and alter nothing."""

import hashlib

import pytest

import dsec

IMAGE, JOB, PROJECT = "hello:v1", "run", "vision"
SMALL = {"backend": "container", "memory": "64M", "disk": "16M", "ttl": "36500d"}

NOTE = b"kept from one release to the next\n"
ODD_NAME = "/data/caf\udce9"
LARGE = hashlib.shake_128(b"large").digest(1000) * 100
"""Too long for a line of a log."""

SCATTERED_SIZE = 8 << 20
SCATTERED = [(3 * 4096 * n, b"%08d" % n * 512) for n in range(600)]
"""Blocks laid over `LARGE`, as a VM's pages over its template: two pages of index, with holes and skips."""


def episode(job):
    """A script that the fixture has logged. Whether it runs or is replayed, it must see the same."""
    box = job.create(IMAGE, key="task", labels={"split": "train"}, env={"A": "1"}, **SMALL)
    result = box.exec(["/hello"], stdin=b"in", env={"B": "2"}, timeout=60)
    assert (result.exit_code, result.stdout) == (3, b"hello\n")
    assert box.spawn(["/hello"]).wait().stdout == b"hello\n"
    box.write_file("/large", LARGE)
    assert box.read_file("/large") == LARGE
    assert box.read_file(ODD_NAME) == NOTE
    assert box.stat("/large").size == len(LARGE)
    assert sorted(each.name for each in box.list_dir("/data")) == ["caf\udce9", "link"]
    with pytest.raises(FileNotFoundError):
        box.read_file("/missing")
    assert box.record({"tokens": [17, 4]}) == {"tokens": [17, 4]}
    assert box.commit("committed") == "committed:latest"
    [twin] = box.fork(1)
    assert twin.read_file("/data/link") == NOTE
    twin.finish(reward=0.25)
    box.finish(reward=1.0)


def unfinished_episode(job) -> dsec.Sandbox:
    """Its sandbox was running when the fixture was taken."""
    box = job.create(IMAGE, key="unfinished", **SMALL)
    assert box.exec(["/hello"]).stdout == b"hello\n"
    return box
