"""One job on two nodes."""

import os

import pytest

import dsec
from dsec.wire import cluster as wire
from scripts.cluster import CONTAINERS, Cluster
from tests.dsec.nodes import BASE, eventually

SMALL = {"backend": "container", "memory": "64M"}
SETTINGS = CONTAINERS + "restart_grace = 1\n[rollouts]\nflush_interval = 0.1\n"
STEP = "echo x >> /f; head -c 99000 /dev/urandom"


@pytest.mark.parametrize("s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keys_jobs_and_streams_work_through_any_node_and_logs_move_or_end_as_lost(s3):
    with (
        Cluster(2, settings=SETTINGS, s3=s3) as cluster,
        cluster.outside.entered(),
        cluster.client(cluster.hosts[0]) as first,
        cluster.client(cluster.hosts[1]) as second,
    ):
        near, far = first.job("run"), second.job("run")
        keys, results = {host.name: [] for host in cluster.hosts}, {}
        while min(map(len, keys.values())) < 2:
            box = near.create(BASE, key=(key := os.urandom(4).hex()), **SMALL)
            keys[box.info().node].append(key)
            results[key] = box.exec(STEP)

        def replay(job, key):
            box = job.create(BASE, key=key, **SMALL)
            assert box.exec(STEP) == box.history()[0].result == results[key]
            return box

        finished, moving = [keys[name].pop() for name in keys], keys["node1"]
        for key in finished:
            older = replay(near, key)
            replay(far, key).finish(reward=1)
            replay(near, key).finish(reward=1)
            with pytest.raises(dsec.Error):
                older.exec("true")
        early = list(far.trajectories(wait=False))
        assert sorted(each.key for each in early) == sorted(finished)

        far.pause()
        assert {box.info().state for box in first.list(job="run")} == {"paused"}
        assert (near.info().state, near.info().open) == ("paused", len(results) - 2)
        near.resume()
        assert {box.info().state for box in first.list(job="run")} == {"running"}

        cluster.ask(cluster.hosts[0], wire.DRAIN, wire.Drain(allow_process_loss=True), "node1")
        eventually(lambda: {box.info().node for box in second.list(job="run")} == {"node2"}, 60)
        cluster.ask(cluster.hosts[0], wire.DRAIN, wire.Drain(undo=True), "node1")
        (moved := replay(near, moving[0])).write_file("/g", "")
        assert moved.read_file("/f") == b"x\n"
        moved.finish(reward=2)
        for key in moving[1:]:  # one that is still evicted would outlive its new host too
            replay(near, key).exec("true")

        cluster.hosts[1].kill()
        stream, rest = near.trajectories(after=early[-1].cursor), set(results) - set(finished)
        late = {each.key: each for each in (next(stream) for _ in rest)}
        assert {key: each.status for key, each in late.items()} == dict.fromkeys(rest, "lost") | {
            moving[0]: "finished"
        }
        assert all(each.steps[0].result == results[key] for key, each in late.items())
        with pytest.raises(dsec.SandboxLost):
            replay(near, keys["node2"][0]).exec("true")
        replay(near, finished[1]).finish(reward=1)
        with near.create(BASE, key=keys["node2"][0], if_exists="restart", **SMALL) as fresh:
            assert fresh.exec("cat /f").exit_code == 1
        near.close()
        assert [each.id for each in stream] == [fresh.id]
        near.delete()
        assert first.jobs() == []
        assert "Traceback" not in "".join(host.log() for host in cluster.hosts)
