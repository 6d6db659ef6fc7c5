"""A stand-in for the internet, made of network namespaces, with no route to any real network.

    with Outside() as outside, outside.host.entered():
        (home.path / "node.toml").write_text(outside.settings)
        ...  # a node, or `open_host`, that starts here takes `outside.host` for its host

A sandbox with a network changes its host's firewall, so every test of one belongs in such a block. The tests run
under `guarding`, which fails one that forgets.
"""

import contextlib
import http.server
import io
import os
import socket
import socketserver
import struct
import threading
import zipfile
from pathlib import Path

from scripts.networks import Machine, Network

PUBLIC, OTHER, PRIVATE, DNS = "203.0.113.10", "203.0.113.20", "10.99.0.5", "10.99.0.53"
"""The world's addresses. Each serves HTTP on ports 80 and 8080, and echoes TCP and UDP on port 7."""

PACKAGE, INDEX = "greeting", "http://pypi.test/simple"
PIP_INSTALL = f"pip install -q --index-url {INDEX} --trusted-host pypi.test {PACKAGE}"


def guarding() -> dict[str, str]:
    """Variables under which no sandbox can get a network from this thread's namespace. See guard/nft."""
    return {
        "DSEC_GUARDED_NETWORK": os.readlink("/proc/thread-self/ns/net"),
        "PATH": f"{Path(__file__).with_name('guard')}:{os.environ['PATH']}",
    }


class Outside(Network):
    def __init__(self) -> None:
        super().__init__()
        self.names = {"pypi.test": PUBLIC, "other.test": OTHER, "mirror.test": PRIVATE}
        """What DNS answers, also for every name below one of these."""
        self.files = {"/": b"hello"} | _index()
        self.queries: list[str] = []
        self.requests: list[str] = []
        """The first line of each HTTP request. Port 8080 can so stand in for a proxy."""
        self.settings = f'[network]\ndns = ["{DNS}"]\n'
        self._hosts = 0
        try:
            self.world = self._new(PUBLIC)
            addresses = (f"address add {address}/32 dev lo" for address in (PUBLIC, OTHER, PRIVATE, DNS))
            self.world.run("ip", "\n".join(["link set lo up", *addresses]))
            with self.world.entered(), open("/proc/sys/net/ipv4/ip_forward", "w") as forwarding:
                forwarding.write("1")
            for port in (80, 8080):
                self.serve(self.world, port, _Web)
            self.serve(self.world, 7, _Echo)
            self.serve(self.world, 7, _EchoDatagram, udp=PUBLIC)
            self.serve(self.world, 53, _Dns, udp=DNS)
            self.host = self.add_host()
        except BaseException:
            self.close()
            raise

    def add_host(self, *, routed: bool = True) -> Machine:
        """A machine with a public address. Hosts reach one another. Without `routed`, it has no route out."""
        self._hosts += 1
        gateway, link = f"198.51.100.{4 * self._hosts + 1}", f"host{self._hosts}"
        host = self._new(f"198.51.100.{4 * self._hosts + 2}")
        far_end = f"peer name eth0 netns /proc/{os.getpid()}/fd/{host.namespace}"
        self.world.run("ip", f"link add {link} up type veth {far_end}\naddress add {gateway}/30 dev {link}")
        route = f"route add default via {gateway}" if routed else ""
        host.run("ip", f"link set lo up\naddress add {host.ip}/30 dev eth0\nlink set eth0 up\n{route}")
        with host.entered(), open("/proc/sys/net/ipv4/ip_forward", "w") as forwarding:
            forwarding.write("0")  # a new namespace takes after the real host
        return host

    def serve_web(self, machine: Machine, port: int) -> None:
        self.serve(machine, port, _Web)

    def serve(
        self, machine: Machine, port: int, handler: type[socketserver.BaseRequestHandler], udp: str = ""
    ) -> None:
        """On TCP at all of the machine's addresses, or on UDP at one."""
        with machine.entered():
            server = (_UdpServer if udp else _TcpServer)((udp, port), handler)
            server.outside = self
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)


class _TcpServer(socketserver.ThreadingTCPServer):
    outside: Outside
    daemon_threads = True
    request_queue_size = 1024


class _UdpServer(socketserver.UDPServer):
    outside: Outside


class _Web(http.server.BaseHTTPRequestHandler):
    server: _TcpServer

    def do_GET(self) -> None:
        self.server.outside.requests.append(self.requestline)
        path = "/" + self.path.split("/", 3)[3] if "://" in self.path else self.path
        body = self.server.outside.files.get(path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body or b"")

    def do_CONNECT(self) -> None:
        """The tunnel leads to an echo."""
        self.server.outside.requests.append(self.requestline)
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        _echo(self.connection)

    def log_message(self, format: str, *args: object) -> None:
        pass


def _echo(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := connection.recv(1 << 16):
            connection.sendall(data)


class _Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        _echo(self.request)


class _EchoDatagram(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        self.wfile.write(self.rfile.read())


class _Dns(socketserver.DatagramRequestHandler):
    server: _UdpServer

    def handle(self) -> None:
        query, labels = self.rfile.read(12), []
        while size := self.rfile.read(1)[0]:
            labels.append(self.rfile.read(size).decode().lower())
        wants_address = self.rfile.read(4)[:2] == b"\0\1"
        outside = self.server.outside
        outside.queries.append(".".join(labels))
        domains = (".".join(labels[n:]) for n in range(len(labels)))
        address = next((outside.names[domain] for domain in domains if domain in outside.names), None)
        answer = b""
        if address and wants_address:
            answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        header = struct.pack(">HHHHH", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
        self.wfile.write(query[:2] + header + self.packet[12 : self.rfile.tell()] + answer)


def _index() -> dict[str, bytes]:
    wheel, name = io.BytesIO(), f"{PACKAGE}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{PACKAGE}.py", "print('hello')\n")
        for file, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"{PACKAGE}-1.0.dist-info/{file}", text)
    page = f'<!DOCTYPE html><a href="/{name}">{name}</a>'
    return {f"/simple/{PACKAGE}/": page.encode(), f"/{name}": wheel.getvalue()}
