import os
import time
from pathlib import Path

import pytest

from dsec import ImageNotFound
from dsec.home import Home
from dsec_fs.store import Missing, OriginFailed, Store, directory, keys
from dsec_fs.store.gc import collect
from tests.dsec_fs.images.tars import dsec_fs
from tests.dsec_fs.store.samples import put


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def go_away(path):
    path.rename(path.with_name("away"))


def test_a_directory_that_vanishes_is_an_outage_and_not_an_empty_store(path, monkeypatch):
    monkeypatch.setattr(directory, "OUTAGE_SECONDS", 0.1)
    put(store := Store(path), b"x", name="a")
    go_away(path)
    with pytest.raises(OriginFailed, match="vanished"):
        put(store, b"y")
    assert not path.exists()
    (path / keys.PINS).mkdir(parents=True)  # by a host that never saw the store
    with pytest.raises(OriginFailed, match="vanished"):
        store.resolve("a")


@pytest.mark.parametrize("work", [lambda store: store.resolve("a"), lambda store: put(store, b"y", name="b")])
def test_a_short_outage_costs_only_time(path, monkeypatch, work):
    put(store := Store(path), b"x", name="a")
    go_away(path)
    monkeypatch.setattr(time, "sleep", lambda _: path.with_name("away").rename(path))
    work(store)
    assert "a:latest" in store.names()


def test_a_listing_is_never_cut_short_by_an_outage(path):
    store = Store(path, retry=False)
    put(store, b"x")
    put(store, b"y")
    next(listing := store.origin.list(keys.INDEXES))
    go_away(path)
    with pytest.raises(OriginFailed, match="vanished"):
        next(listing)


def test_a_home_remembers_its_store_for_later_processes(path, tmp_path):
    home, env = Home(tmp_path), {**os.environ, "DSEC_HOME": str(tmp_path), "DSEC_STORE": str(path)}
    with pytest.raises(ImageNotFound):
        Store(path, home=home).resolve("a")
    put(Store(path, home=home), b"x", name="a")
    go_away(path)
    with pytest.raises(OriginFailed, match="vanished"):
        Store(path, retry=False, home=home).resolve("a")
    (line,) = dsec_fs("inspect", "a", env=env, status=1).stderr.splitlines()
    Path(line.split()[-2]).unlink()  # as it advises
    assert dsec_fs("ls", "--json", env=env).stdout == "[]\n"


def test_neither_a_trace_nor_gc_takes_the_place_of_a_store_that_was_never_seen(path):
    with pytest.raises(Missing):
        Store(path).put_trace("0" * 64, b"trace")
    assert collect(Store(path).origin).bytes == 0
    assert not path.exists()
