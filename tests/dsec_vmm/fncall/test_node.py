"""Through the SDK and a real node."""

from pathlib import Path

import dsec
from tests.dsec.nodes import end_node, eventually, node_home

HOSTNAME = "import socket\ndef f(): return socket.gethostname()"


def test_the_containers_of_a_killed_node_are_swept_by_the_next():
    with node_home() as home, dsec.Client() as client:

        def cgroups(name):
            root = Path("/sys/fs/cgroup")
            return [*root.glob(f"{home.cgroup}/{name}"), *root.glob(f"*/{home.cgroup}/{name}")]

        name = client.call(HOSTNAME, "f")
        assert client.list() == []
        end_node(home)
        assert cgroups(name)
        assert client.list() == []
        assert client.call(HOSTNAME, "f") != name
        eventually(lambda: not cgroups(name))
