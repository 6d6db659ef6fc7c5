"""HTTP/1.1 to etcd and to other members, on trio's streams: a request may be written while its answer is read."""

import contextlib
import ipaddress
import socket
import ssl
import urllib.parse
from collections.abc import Iterator, Sequence

import h11
import trio

from dsec.client.connection import Broken, Refused, keep_alive
from dsec.errors import InvalidSpec
from dsec_fs.idle import Idle

Headers = Sequence[tuple[bytes, bytes]]

_MAX_IDLE = 32
_PIECE = 256 << 10
_FAILURES = (trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError, OSError)


def parse_url(text: str, what: str) -> urllib.parse.SplitResult:
    """`HOST:PORT` means http."""
    url = text.strip().rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#") and not parts.path
        if (
            plain
            and parts.scheme in ("http", "https")
            and parts.port
            and (parts.hostname or "").encode("idna")
        ):
            return parts
    raise InvalidSpec(f"{what}: {text!r} is not of the form http://HOST:PORT or https://HOST:PORT")


def _reason(error: BaseException) -> str:
    while cause := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, h11.ProtocolError):
        return "the connection was closed, or the answer is not HTTP"
    return (error.strerror if isinstance(error, OSError) else None) or str(error) or "the connection broke"


class Link:
    """One connection. Every failure of it is `Broken`."""

    def __init__(self, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self.http = h11.Connection(h11.CLIENT)
        self._socket, self._stream = plain.socket, stream

    async def write(self, data: bytes) -> None:
        try:
            await self._stream.send_all(data)
        except _FAILURES as error:
            raise Broken(_reason(error)) from None

    async def read(self) -> bytes:
        try:
            return bytes(await self._stream.receive_some(_PIECE))
        except _FAILURES as error:
            raise Broken(_reason(error)) from None

    async def send(self, *events: h11.Event) -> None:
        await self.write(b"".join([self.http.send(event) or b"" for event in events]))

    async def _next(self) -> object:
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self.http.receive_data(await self.read())
        except h11.ProtocolError as error:
            raise Broken(_reason(error)) from None
        return event

    async def head(self) -> h11.Response | h11.InformationalResponse:
        if not isinstance(event := await self._next(), h11.Response | h11.InformationalResponse):
            raise Broken("the connection was closed")
        return event

    async def piece(self) -> bytes:
        """Of the answer's body. Empty at its end."""
        return bytes(event.data) if isinstance(event := await self._next(), h11.Data) else b""

    async def body(self) -> bytes:
        pieces = []
        while piece := await self.piece():
            pieces.append(piece)
        return b"".join(pieces)

    @property
    def stale(self) -> bool:
        """Of an idle one: whether the other end has closed it."""
        return self._socket.is_readable()

    def close(self) -> None:
        self._socket.close()


class Server:
    """An address, and the idle connections to it."""

    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        parts = parse_url(url, "url")
        self.url = parts.geturl()
        self._host, self._port, self._netloc = parts.hostname or "", parts.port or 0, parts.netloc.encode()
        self._tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self.idle = Idle[Link](_MAX_IDLE)

    def request(self, method: str, target: bytes, headers: Headers) -> h11.Request:
        return h11.Request(method=method, target=target, headers=[(b"host", self._netloc), *headers])

    async def take(self) -> Link:
        """`Refused` means that nothing was sent."""
        while self.idle:
            if not (link := self.idle.take()).stale:
                return link
            link.close()
        try:
            plain = await trio.open_tcp_stream(self._host, self._port)
        except OSError as error:
            raise Refused(_reason(error)) from None
        keep_alive(plain.socket)  # type: ignore[arg-type]
        if self._tls is None:
            return Link(plain, plain)
        secure = trio.SSLStream(plain, self._tls, server_hostname=self._host, https_compatible=True)
        try:
            await secure.do_handshake()
        except BaseException as error:
            plain.socket.close()
            if isinstance(error, _FAILURES):
                raise Refused(_reason(error)) from None
            raise
        return Link(plain, secure)

    @contextlib.contextmanager
    def lending(self, link: Link) -> Iterator[Link]:
        """Keeps the connection for another request, if the block leaves it fit for one."""
        try:
            yield link
        except BaseException:
            link.close()
            raise
        if link.http.our_state is link.http.their_state is h11.DONE:
            link.http.start_next_cycle()
            self.idle.keep(link)
        else:
            link.close()

    async def start(self, link: Link, method: str, target: bytes, headers: Headers, body: bytes) -> None:
        head = self.request(method, target, [*headers, (b"content-length", b"%d" % len(body))])
        await link.send(head, h11.Data(body), h11.EndOfMessage())

    def close(self) -> None:
        self.idle.close()


def own_url(listen: str, etcd: str, *, tls: bool) -> str:
    """How others would reach a node. If it listens on every address: by the one on its route to etcd."""
    host, _, port = listen.rpartition(":")
    if (host := host.strip("[]")) in ("0.0.0.0", "::"):
        parts, host = parse_url(etcd, "etcd"), socket.gethostname()
        with contextlib.suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(
                parts.hostname, parts.port, type=socket.SOCK_DGRAM
            )[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # nothing is sent
                if not ipaddress.ip_address(near := probe.getsockname()[0]).is_loopback:
                    host = near
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
