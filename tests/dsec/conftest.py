import signal

import pytest

import dsec
from tests.dsec.nodes import BASE, node_home

# A script's background job ignores SIGINT, and so would every program that a test means to interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def node():
    with node_home() as home:
        yield home


@pytest.fixture(scope="module")
def client(node):
    with dsec.Client() as client:
        yield client


@pytest.fixture
def box(client):
    with client.create(BASE) as box:
        yield box
