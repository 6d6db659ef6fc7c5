"""One HTTP/1.1 connection on a non-blocking socket."""

import contextlib
import errno
import os
import resource
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

import h11

from dsec.client.runtime import Runtime
from dsec.errors import Error, NoCapacity

T = TypeVar("T")

Wait = Callable[[socket.socket, bool], Awaitable[None]]
"""Returns once the socket can be read (False) or written (True), or raises to give up."""

CHUNK = 1 << 20


class Broken(Exception):
    """The connection failed. Not an `OSError`: those come from a sandbox's files, or the caller's."""


class Refused(Broken):
    """No connection was made, so nothing was sent."""


class Cipher(Protocol):
    def seal(self, plain: memoryview) -> bytes: ...

    def unseal(self, sealed: bytes) -> bytes:
        """All that can be read by now, which may be nothing."""


class Connection:
    def __init__(self, sock: socket.socket, runtime: Runtime, wait: Wait) -> None:
        self.socket = sock
        self.wait = wait
        self.http = h11.Connection(h11.CLIENT)
        self.cipher: Cipher | None = None
        self._runtime = runtime

    @classmethod
    async def open(cls, family: int, address: Any, runtime: Runtime, wait: Wait) -> "Connection":
        connection = cls(_new_socket(family), runtime, wait)
        try:
            if (failure := connection.socket.connect_ex(address)) == errno.EINPROGRESS:
                await wait(connection.socket, True)
                failure = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if failure:
                raise Refused(os.strerror(failure))
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        self.socket.close()

    __del__ = close

    def abort(self) -> None:
        """Drops what has not got through. After `close`, TCP would deliver it whenever the network came back."""
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    async def send(self, *pieces: bytes) -> None:
        if self.cipher is None:
            await self._send(*pieces)
            return
        whole = memoryview(b"".join(pieces))
        for start in range(0, len(whole), CHUNK):
            await self._send(self.cipher.seal(whole[start : start + CHUNK]))

    async def _send(self, *pieces: bytes) -> None:
        rest = [memoryview(piece) for piece in pieces if piece]
        while rest:
            try:
                sent = self.socket.sendmsg(rest)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise Broken(error.strerror) from None
            while rest and sent >= len(rest[0]):
                sent -= len(rest.pop(0))
            if rest:
                rest[0] = rest[0][sent:]
                await self.wait(self.socket, True)

    def receive_now(self) -> bytes | None:
        try:
            data = self.socket.recv(CHUNK)
        except BlockingIOError:
            return None
        except OSError as error:
            raise Broken(error.strerror) from None
        if not data:
            raise Broken("the connection was closed")
        return (self.cipher.unseal(data) or None) if self.cipher else data

    async def receive(self) -> bytes:
        await self.wait(self.socket, False)
        while (data := self.receive_now()) is None:
            await self.wait(self.socket, False)
        return data

    async def request(
        self,
        method: str,
        target: str,
        headers: Sequence[tuple[str, str]],
        body: bytes | Callable[[], Awaitable[bytes]] = b"",
    ) -> None:
        """Sends a request. A streamed body is called for its chunks until one is empty."""
        if isinstance(body, bytes):
            headers = [*headers, ("Content-Length", str(len(body)))]
            head = h11.Request(method=method, target=target, headers=headers)
            await self._send_events(head, h11.Data(body), h11.EndOfMessage())
            return
        headers = [*headers, ("Transfer-Encoding", "chunked")]
        await self._send_events(h11.Request(method=method, target=target, headers=headers))
        while chunk := await body():
            await self._send_events(h11.Data(chunk))
            if early := self.receive_now():  # a refusal, so the rest need not be sent
                self.http.receive_data(early)
                return
        await self._send_events(h11.EndOfMessage())

    async def _send_events(self, *events: h11.Event) -> None:
        await self.send(
            *(piece for each in events for piece in self.http.send_with_data_passthrough(each) or ())
        )

    async def _next_event(self) -> h11.Event | type[h11.PAUSED]:
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self.http.receive_data(await self.receive())
        except h11.RemoteProtocolError as error:
            raise Error(f"the answer is not HTTP, so this is no dsec node ({error})") from None
        return event  # type: ignore[return-value]

    async def status(self) -> int:
        event = await self._next_event()
        assert isinstance(event, h11.Response | h11.InformationalResponse)
        return event.status_code

    async def read_some(self) -> bytes:
        """The next piece of the answer's body. Empty at its end."""
        event = await self._next_event()
        return event.data if isinstance(event, h11.Data) else b""

    async def read_all(self) -> bytearray:
        body = bytearray()
        while piece := await self.read_some():
            body += piece
        return body

    def is_fresh(self) -> bool:
        """Of an idle connection: False if the node has closed it meanwhile."""
        try:
            return self.receive_now() is None
        except Broken:
            return False

    def recycle(self) -> bool:
        """Makes the connection ready for another request, if the last one left it able to take one."""
        if done := self.http.our_state is h11.DONE and self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return done


def keep_alive(sock: socket.socket) -> None:
    """Has the kernel notice, within about a minute, a TCP connection whose other end is gone."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3), ("TCP_NODELAY", 1)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _new_socket(family: int) -> socket.socket:
    try:
        sock = socket.socket(family)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise Refused(error.strerror) from None
        # The usual soft limit of 1,024 is there for `select`, and is less than one client's requests.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            sock = socket.socket(family)
        except (OSError, ValueError):
            raise NoCapacity(
                f"this process may open only {soft} files, and each request in flight needs one; "
                "raise `ulimit -n`"
            ) from None
    sock.setblocking(False)
    if family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)
    else:
        keep_alive(sock)
    return sock
