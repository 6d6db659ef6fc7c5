"""A real failure of the platform that passes: the node stands still for longer than a client waits."""

import contextlib
import functools
import os
import signal
import socket
import struct
from unittest import mock

import dsec
from dsec.home import Home


def impatient():
    """Clients made in the block give up on a silent node soon."""
    kinds = {name: functools.partial(getattr(dsec, name), timeout=2) for name in ("Client", "AsyncClient")}
    return mock.patch.multiple(dsec, **kinds)


@contextlib.contextmanager
def node_stalled():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(Home.at().socket))
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def sandboxes():
    with dsec.Client() as client:
        return client.list(all=True)
