"""Hosts in network namespaces on one bridge, with no route to anywhere else, and links that can be spoilt."""

import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    with open(_OWN) as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


@dataclass(frozen=True)
class Machine:
    ip: str
    namespace: int
    """A descriptor. Nothing else holds the namespace, so it cannot outlive this process and its children."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that this thread makes in the block are the machine's."""
        with _coming_back():
            _check(_libc.setns(self.namespace, _CLONE_NEWNET))
            yield

    def run(self, program: str, script: str) -> None:
        """Runs lines of `ip`, `tc` or `nft`."""
        command = [program, "-f" if program == "nft" else "-batch", "-"]
        with self.entered():
            subprocess.run(
                command, input=script.encode(), check=True, env={"PATH": "/usr/sbin:/sbin:/usr/bin"}
            )

    def shape(self, rate: str, device: str = "eth0") -> None:
        """Limits what the machine sends, to a rate such as `1gbit`."""
        self.run("tc", f"qdisc replace dev {device} root tbf rate {rate} burst 256k latency 20ms")

    @contextlib.contextmanager
    def dropping(self, percent: int = 100) -> Iterator[None]:
        """Silently drops that share of the packets that come to the machine."""
        rule = f"numgen random mod 100 <= {percent - 1} drop"
        self.run("nft", f"table ip loss {{ chain lose {{ type filter hook input priority 0; {rule}; }}; }}")
        try:
            yield
        finally:
            self.run("nft", "delete table ip loss")


class Network(contextlib.ExitStack):
    def __init__(self, rate: str | None = None) -> None:
        """`rate` limits each machine's link, both ways."""
        super().__init__()
        self._rate, self._count = rate, 0

    @functools.cached_property
    def _hub(self) -> Machine:
        hub = self._new("")
        hub.run("ip", "link add hub up type bridge")
        return hub

    def add(self) -> Machine:
        self._count += 1
        machine, port = self._new(f"10.77.0.{self._count}"), f"port{self._count}"
        far_end = f"peer name eth0 netns /proc/{os.getpid()}/fd/{machine.namespace}"
        self._hub.run("ip", f"link add {port} up master hub type veth {far_end}")
        machine.run("ip", f"link set lo up\naddress add {machine.ip}/24 dev eth0\nlink set eth0 up")
        if self._rate:
            machine.shape(self._rate)
            self._hub.shape(self._rate, port)
        return machine

    def _new(self, ip: str) -> Machine:
        with _coming_back():
            _check(_libc.unshare(_CLONE_NEWNET))
            namespace = os.open(_OWN, os.O_RDONLY)
        self.callback(os.close, namespace)
        return Machine(ip, namespace)


class Proxy(contextlib.ExitStack):
    """Forwards a port of a machine to another of its ports. It stands in for netem, which may be missing."""

    def __init__(self, machine: Machine, target: int, delay: float = 0) -> None:
        super().__init__()
        self.delay = delay
        """Added to each request."""
        self.corrupt = False
        """Whether to flip a bit in each large piece of an answer."""
        self._target = machine.ip, target
        with machine.entered():
            listener = self.enter_context(socket.create_server((machine.ip, 0), backlog=1024))
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self.port: int = listener.getsockname()[1]

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=[listener.accept()[0]], daemon=True).start()

    def _join(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self._copy, args=[server, client, False], daemon=True)
            answers.start()
            self._copy(client, server, True)
            answers.join()

    def _copy(self, source: socket.socket, sink: socket.socket, is_request: bool) -> None:
        buffer = memoryview(bytearray(256 << 10))
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                if is_request:
                    time.sleep(self.delay)
                elif self.corrupt and size > 8192:
                    buffer[size - 1024] ^= 1
                sink.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
