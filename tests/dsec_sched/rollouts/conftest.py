import concurrent.futures
import os

import pytest

import dsec
from tests.dsec.nodes import node_home


@pytest.fixture(scope="module")
def node():
    with node_home() as home:
        (home.path / "node.toml").write_text('[rollouts]\nflush_interval = 0.1\nmax_payload = "6M"\n')
        yield home


@pytest.fixture(scope="module")
def client(node):
    with dsec.Client() as client:
        yield client


@pytest.fixture
def job(client, threads):
    """It is closed before the threads are joined, as one of them may be waiting for it."""
    job = client.job(f"a job/{os.urandom(4).hex()}?&=..\udcff")
    yield job
    job.close()


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads
