"""The server's first process. Whatever surprises it ends it, and the host then replaces the container."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time

from . import system, traces, wire, zygote

_ORDERS, _REPORTS = 0, 1
_PIECE = 1 << 16


def main() -> None:
    """The arguments are the user id of the calls, the most bytes in an answer, and the modules to preload."""
    uid, max_answer, modules = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    os.umask(0o022)
    with contextlib.suppress(PermissionError):  # the node itself may have been given a floor
        system.set_oom_score(0)
    traces.furnish(uid)
    channel, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = os.fork()
    if not pid:
        channel.close()
        zygote.serve(other_end, uid, modules)
        os._exit(0)
    other_end.close()
    greeting = channel.recv(_PIECE)
    if greeting != zygote.LOADED:
        ended = f"preload: Python crashed or ran out of memory while importing {', '.join(modules)}"
        _report(wire.REFUSED, greeting or ended.encode())
        return
    footprint, baseline = _private_memory(pid), traces.Baseline(uid)
    while True:
        with contextlib.closing(_Runner(channel, uid)) as runner:
            _report(wire.READY, number=footprint)
            runner.run(max_answer)
        if not baseline.restore():
            return


def _private_memory(pid: int) -> int:
    with open(f"/proc/{pid}/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _report(kind: int, body: bytes | bytearray = b"", output: bytes = b"", number: int = 0) -> None:
    header = wire.REPORT.pack(kind, len(body), len(output), number)
    for part in (header + body + output,) if len(body) < _PIECE else (header, body, output):
        system.write_all(_REPORTS, part)


def _take_order() -> tuple[int, int, float]:
    return wire.ORDER.unpack(system.read_exactly(_ORDERS, wire.ORDER.size))


class _Runner:
    """The keeper's view of one. Its pipes are new, since a call can change a pipe's size and flags."""

    def __init__(self, channel: socket.socket, uid: int) -> None:
        self._channel, self._uid = channel, uid
        (request, self._request), (self._answer, answer), (self._output, output) = (
            os.pipe() for _ in range(3)
        )
        os.fchown(output, uid, uid)  # so that it can open /dev/stdout
        channel.sendmsg(
            [b"f"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, zygote.PIPES.pack(request, answer, output))]
        )
        for fd in (request, answer, output):
            os.close(fd)
        (self._pid,) = wire.NUMBER.unpack(system.read_exactly(self._answer, wire.NUMBER.size))
        os.set_blocking(self._answer, False)
        os.set_blocking(self._output, False)
        self._said, self._printed = bytearray(), b""

    def run(self, max_answer: int) -> None:
        """Reports on the next call as early as it can, and returns when nothing of that call is running."""
        kind = None
        while kind != wire.CALL:
            kind, size, timeout = _take_order()
        self._pass_request(size)
        kind = self._watch(time.monotonic() + timeout, max_answer)
        if kind in (wire.STOPPED, wire.OVERSIZED):
            system.kill_user(self._uid)
        status = 0 if kind == wire.ANSWERED else self._wait()
        self._read_output()
        del self._said[: wire.LENGTH.size]
        _report(kind, self._said if kind == wire.ANSWERED else b"", self._printed, status)
        if kind == wire.ANSWERED:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._wait()

    def _pass_request(self, size: int) -> None:
        prefix = wire.LENGTH.pack(size)
        while size:
            piece = system.read_exactly(_ORDERS, min(size, _PIECE))
            with contextlib.suppress(BrokenPipeError):  # its arguments alone may pass its memory limit
                system.write_all(self._request, prefix + piece)
            size, prefix = size - len(piece), b""

    def _watch(self, deadline: float, max_answer: int) -> int:
        channel, poll = self._channel.fileno(), select.poll()
        for fd in (_ORDERS, channel, self._answer, self._output):
            poll.register(fd, select.POLLIN)
        while True:
            left = deadline - time.monotonic()
            ready = dict(poll.poll(1000 * max(left, 0)))
            if self._output in ready and not self._read_output():
                poll.unregister(self._output)
            if self._answer in ready:
                piece = os.read(self._answer, _PIECE)
                if not piece:
                    poll.unregister(self._answer)
                self._said += piece
                if len(self._said) >= wire.LENGTH.size:
                    (size,) = wire.LENGTH.unpack_from(self._said)
                    if size > max_answer:
                        return wire.OVERSIZED
                    if len(self._said) >= wire.LENGTH.size + size:
                        del self._said[wire.LENGTH.size + size :]
                        return wire.ANSWERED
            elif channel in ready:
                return wire.EXITED
            if left <= 0 or _ORDERS in ready:
                return wire.STOPPED

    def _read_output(self) -> bool:
        """False at its end."""
        try:
            piece = os.read(self._output, _PIECE)
        except BlockingIOError:
            return True
        self._printed = (self._printed + piece)[-wire.MAX_OUTPUT :]
        return bool(piece)

    def _wait(self) -> int:
        status: int = wire.NUMBER.unpack(self._channel.recv(wire.NUMBER.size))[0]
        return status

    def close(self) -> None:
        for fd in (self._request, self._answer, self._output):
            os.close(fd)
