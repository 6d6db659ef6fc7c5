"""Each side of the agent's protocol against a peer that sends nonsense. The agent is built with the sanitizers."""

import collections
import contextlib
import io
import itertools
import socket
import tarfile

import trio
import trio.testing

import dsec
from dsec.wire import codec
from dsec_vmm.agent import wire
from dsec_vmm.agent.wire import Frame, Kind
from tests.dsec_vmm.agent.harness import dialler, open_guest, start_agent
from tests.dsec_vmm.agent.test_hostile_guest import data, done, frame
from tests.fuzzing import fuzzer, mutate, number

# The host, against a mock agent


async def read_output(guest):
    async with guest.process(1).output() as chunks:
        return [chunk async for chunk in chunks]


async def use_port(guest):
    with contextlib.suppress(trio.BrokenResourceError):
        async with await guest.connect(80) as port:
            await port.send_all(b"ping")
            return await port.receive_some()
    return None


CALLS = (
    lambda guest: guest.exec("true", stdin=b"input", max_output=100),
    lambda guest: guest.process(1).wait(),
    lambda guest: guest.stat("/a"),
    lambda guest: guest.list_dir("/a"),
    lambda guest: guest.read_file("/a", max_bytes=100),
    lambda guest: guest.write_file("/a", b"input"),
    lambda guest: guest.processes(),
    lambda guest: guest.link.control("sync"),
    read_output,
    use_port,
)
ENTRY = bytes(32) + b"\1" + bytes(7)


def forged_reply(dice):
    frames, offset = [], 0
    for _ in range(dice.randrange(4)):
        if dice.random() < 0.6:
            payload = dice.choice([ENTRY, ENTRY + b"a", bytes(16), b"text"])
            frames.append(
                data(number(dice, offset), mutate(dice, payload) if dice.random() < 0.3 else payload)
            )
            offset += len(payload)
        else:
            frames.append(frame(Frame.STATE, wire.STATE.pack(number(dice), number(dice), dice.randrange(8))))
    reply = b"".join(frames) + (
        mutate(dice, done(text=b"text"), resize=False) if dice.random() < 0.5 else done()
    )
    return mutate(dice, reply) if dice.random() < 0.3 else reply


@contextlib.asynccontextmanager
async def mock_guest(reply):
    """Answers the first bytes after each welcome with the pieces of `reply()`, and hangs up."""
    connections = itertools.count()

    async def play(stream, again):
        with contextlib.suppress(trio.BrokenResourceError):
            async with stream:
                if hello := await stream.receive_some(wire.HELLO.size):
                    token = wire.HELLO.unpack(hello)[-1]
                    await stream.send_all(wire.WELCOME.pack(wire.WELCOME_MAGIC, token, 1, again, 0))
                    await stream.receive_some()
                    for piece in reply():
                        await stream.send_all(piece)

    async def dial():
        ours, theirs = trio.testing.lockstep_stream_pair()
        nursery.start_soon(play, theirs, next(connections) > 0)
        return ours

    async with trio.open_nursery() as nursery:
        async with open_guest(dial) as guest:
            yield guest
        nursery.cancel_scope.cancel()


@fuzzer(400)
async def test_whatever_a_guest_sends_the_caller_gets_a_value_or_an_error_of_that_sandbox(
    dice, rounds, autojump_clock
):
    outcomes = collections.Counter()
    for _ in range(rounds):
        async with mock_guest(lambda: [forged_reply(dice)]) as guest:
            with trio.move_on_after(0.5):
                try:
                    codec.encode(await dice.choice(CALLS)(guest))
                    outcomes["value"] += 1
                except (dsec.SandboxLost, dsec.InvalidSpec, OSError) as error:
                    assert getattr(error, "cause", "guest") == "guest"  # noqa: PT017
                    outcomes[codec.Problem.of(error).error] += 1
                except dsec.Error as error:
                    assert "could not do 'sync'" in str(error)  # noqa: PT017
    assert min(outcomes["value"], outcomes["SandboxLost"]) > rounds / 10


async def test_a_flood_of_real_output_is_paced_and_lets_others_run(autojump_clock):
    count, turns = 30_000, 0

    async def neighbour():
        nonlocal turns
        while True:
            await trio.sleep(0.02)
            turns += 1

    flood = b"".join(data(n, b"a") for n in range(count)) + done()
    async with trio.open_nursery() as nursery, mock_guest(lambda: [flood]) as guest:
        nursery.start_soon(neighbour)
        assert (await guest.exec("true")).stdout == b"a" * count
        nursery.cancel_scope.cancel()
    assert turns >= 20


async def test_a_guest_that_hangs_up_after_each_byte_is_dialled_ever_more_slowly(autojump_clock):
    offsets = itertools.count()
    async with mock_guest(lambda: [data(next(offsets), b"a")]) as guest:
        with trio.move_on_after(1):
            await guest.exec("true")
    assert 100 < next(offsets) < 250


# The agent, against a mock host

STRINGS = {
    Kind.EXEC: ["0", "/tmp", "cat", "PATH=/bin"],
    Kind.SPAWN: ["nobody", "/tmp", "cat", "PATH=/bin"],
    Kind.SHELL: ["0", "/tmp", "sh", "PATH=/bin"],
    Kind.LINE: ["true\n", "true\necho 0 >&0\n"],
    Kind.CONTROL: ["start-clock"],
}
WORDS = ["0", "nobody", "1:1", "missing", "/tmp/file", "/tmp/folder/file", "true", "x" * 5000]


def forged_requests(dice, writer, highest, *, paths=True):
    for own in range(highest + 1, highest + dice.randrange(2, 8)):
        kind, other = dice.randrange(len(Kind) + 1), max(own - dice.randrange(6), 0)
        strings = STRINGS.get(kind, ["0", dice.choice(["/tmp", "/tmp/file"])])
        if dice.random() < 0.2:
            strings = dice.sample(WORDS, dice.randrange(5))
        if not paths:  # which a changed byte could turn into any other
            strings = ["word"] * len(strings)
        limits = [number(dice, usual) for usual in (0, wire.UNLIMITED, 0, 0, 1, 0)]
        request = wire.Request(kind, strings, dice.choice([0, 1, dice.randrange(256)]), other, *limits)
        writer.add_open(own, kind, request.encode()[: None if dice.random() < 0.9 else dice.randrange(66)])
        for _ in range(dice.randrange(4)):
            kind = dice.choice([*Frame, Frame.DATA, Frame.CREDIT, 99])
            payload = {
                Frame.DATA: wire.OFFSET.pack(number(dice)) + b"true\n" * dice.randrange(3),
                Frame.CREDIT: wire.CREDIT.pack(*(number(dice, usual) for usual in (0, 0, 0, wire.WINDOW))),
            }.get(kind, b"")
            writer.add(kind, dice.choice([own, other]), payload[: None if dice.random() < 0.9 else 5])


@contextlib.contextmanager
def greeted(address, dice):
    """A connection, what writes frames for it, what parses its answers, and the agent's highest number."""
    token = dice.randbytes(8)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(address)
        sock.sendall(wire.HELLO.pack(wire.HELLO_MAGIC, 1, bytes([dice.randrange(2)] * 8), token, token))
        welcome = sock.recv(wire.WELCOME.size, socket.MSG_WAITALL)
        parser = wire.Parser(token)
        list(parser.feed(welcome[:-8] + bytes(8)))
        yield sock, wire.Writer(token), parser, wire.WELCOME.unpack(welcome)[-1]


def answered(sock, parser, wanted):
    while received := sock.recv(1 << 20):
        if any(own == wanted and isinstance(each, wire.Done) for own, each in parser.feed(received)):
            return True
    return False


@fuzzer(200)
def test_the_agent_goes_on_after_requests_that_make_no_sense(address, dice, rounds):
    for n in range(rounds):
        with greeted(address, dice) as (sock, writer, parser, highest):
            forged_requests(dice, writer, highest)
            last = Kind.PING if n % 10 else Kind.KILL_ALL
            writer.add_open(highest + 10, last, wire.Request(last).encode())
            sock.sendall(writer.take())
            assert answered(sock, parser, highest + 10)


@fuzzer(600)
def test_the_agent_greets_the_next_host_after_damaged_frames(sanitized_agent, dice, rounds):
    while rounds:
        with start_agent(sanitized_agent) as address:
            while rounds:
                with greeted(address, dice) as (sock, writer, parser, highest):
                    if highest > 2**64 - 10:  # a damaged number has used them all up
                        break
                    rounds -= 1
                    forged_requests(dice, writer, highest, paths=False)
                    sock.sendall(mutate(dice, writer.take()))
                    sock.shutdown(socket.SHUT_WR)
                    with contextlib.suppress(ConnectionResetError):
                        assert not answered(sock, parser, None)


def sample_tar(format):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, kind, link in (
            ("d" * 120, tarfile.DIRTYPE, ""),
            ("link", tarfile.SYMTYPE, "d" * 120),
            ("link/file", tarfile.REGTYPE, ""),
            ("hard", tarfile.LNKTYPE, "link/file"),
        ):
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size, info.mtime = kind, link, 3 * (kind == tarfile.REGTYPE), 1.5
            archive.addfile(info, io.BytesIO(b"abc"))
    return [block for at in range(0, file.tell(), 512) if any(block := file.getvalue()[at : at + 512])]


def damaged_tar(dice, blocks):
    """Its checksums are right."""
    block = bytearray(blocks[n := dice.randrange(len(blocks))])
    is_header, used = block[257:262] == b"ustar", len(block.rstrip(b"\0"))
    start, end = dice.choice([(0, 100), (100, 148), (156, 170), (257, 512)]) if is_header else (0, used)
    block[start:end] = mutate(dice, block[start:end], resize=False)
    if is_header:
        block[148:156] = b" " * 8
        block[148:155] = b"%06o\0" % sum(block)
    return b"".join([*blocks[:n], block, *blocks[n + 1 :], bytes(1024)])


@fuzzer(400)
async def test_the_agent_unpacks_a_damaged_tar_or_refuses_it(address, dice, rounds):
    samples, unpacked = [sample_tar(tarfile.PAX_FORMAT), sample_tar(tarfile.GNU_FORMAT)], 0
    async with open_guest(dialler(address)) as guest:
        for n in range(rounds):
            with contextlib.suppress(dsec.InvalidSpec, OSError):
                await guest.write_tree(f"/tmp/in/{n}", damaged_tar(dice, dice.choice(samples)))
                unpacked += 1
        assert [each.name for each in await guest.list_dir("/tmp")] == ["in"]
    assert rounds / 10 < unpacked < rounds
