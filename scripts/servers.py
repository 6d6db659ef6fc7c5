"""Runs a real server for the length of a test or a benchmark."""

import contextlib
import http.client
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

from dsec_fs.programs import find

_START_SECONDS = 60


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(command: Sequence[str], host: str, port: int, path: str, env: Mapping[str, str]) -> Iterator[int]:
    """Yields the server's process id once `path` answers 200. It has only `env`, and dies with its caller."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [find("setpriv"), "--pdeathsig", "KILL", *command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(host, port, path):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield server.pid
        finally:
            server.kill()


def _answers(host: str, port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False
