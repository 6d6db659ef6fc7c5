"""Whatever answers in the agent's place, it harms only its own link."""

import itertools
import socket

import pytest
import trio

import dsec
from dsec_vmm.agent import wire
from dsec_vmm.agent.wire import Frame
from tests.dsec_vmm.agent.harness import open_guest


def frame(kind, *payload, number=1, detail=0):
    return wire.HEADER.pack(kind, detail, sum(map(len, payload)), number) + b"".join(payload)


def data(offset, payload):
    return frame(Frame.DATA, wire.OFFSET.pack(offset), payload)


def state(received=0, flags=0):
    return frame(Frame.STATE, wire.STATE.pack(received, received, flags))


def done(flags=0, text=b""):
    return frame(Frame.DONE, wire.DONE.pack(0, 0, flags, 0, 0, 0, 0), text)


async def ask(call, replies, *, version=1):
    """Makes `call` on a guest that answers its first request with `replies`, and then hangs up."""
    connections = itertools.count()

    async def play(stream):
        async with stream:
            token = wire.HELLO.unpack(await stream.receive_some(wire.HELLO.size))[-1]
            first = next(connections) == 0
            await stream.send_all(wire.WELCOME.pack(wire.WELCOME_MAGIC, token, version, not first, not first))
            if first and not await stream.receive_some():
                return
            try:
                for reply in replies:
                    await stream.send_all(reply)
            except trio.BrokenResourceError:
                return

    async def dial():
        ours, theirs = (trio.SocketStream(trio.socket.from_stdlib_socket(end)) for end in socket.socketpair())
        nursery.start_soon(play, theirs)
        return ours

    async with trio.open_nursery() as nursery, open_guest(dial) as guest:
        try:
            return await call(guest)
        except dsec.Error as error:
            with pytest.raises(type(error)):
                await guest.link.ping()
            return error


def run(guest):
    return guest.exec(["true"], max_output=1000)


FORGERIES = {
    "a huge frame": (run, [wire.HEADER.pack(Frame.DATA, 0, 1 << 31, 1)]),
    "a host's frame": (run, [frame(Frame.OPEN)]),
    "a stranger's number": (run, [frame(Frame.GONE, number=2)]),
    "a receipt for nothing": (run, [state(received=5)]),
    "repeated output": (run, [data(0, b"a"), data(0, b"a")]),
    "output past the cap": (run, [data(0, bytes(1001))]),
    "output after the end": (run, [done() + data(0, b"a")]),
    "output past the window": (
        lambda guest: guest.link.ping(),
        [data(n << 17, bytes(1 << 17)) for n in range(9)],
    ),
    "crumbs": (lambda guest: guest.link.ping(), [b"".join(data(2 * n, b"a") for n in range(10_000))]),
    "a flood": (run, itertools.repeat(state() * 1000)),
    "only torn frames": (run, [done()[:20]]),
    "a short description": (lambda guest: guest.stat("/"), [data(0, b"abc"), done()]),
    "a short listing": (lambda guest: guest.list_dir("/"), [data(0, b"abc"), done()]),
    "a name that climbs": (
        lambda guest: guest.list_dir("/"),
        [data(0, bytes(32) + b"\4" + bytes(7) + b"../x"), done()],
    ),
}


@pytest.mark.parametrize("name", FORGERIES)
async def test_a_forgery_loses_the_sandbox(name, autojump_clock):
    error = await ask(*FORGERIES[name])
    assert (type(error), error.cause) == (dsec.SandboxLost, "guest")


async def test_a_newer_agent_is_refused_by_name():
    assert "version 2" in str(await ask(run, [], version=2))


async def test_a_guests_words_cannot_steer_a_terminal():
    result = await ask(run, [done(wire.Ending.NOT_STARTED, b"a\x1b[2J\nb\xff")])
    assert result.start_error == "a?[2J?b\ufffd"
