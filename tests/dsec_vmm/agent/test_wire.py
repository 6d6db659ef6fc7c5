import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_vmm.agent import wire
from dsec_vmm.agent.wire import Frame

TOKEN = b"12345678"
WELCOME = wire.WELCOME.pack(wire.WELCOME_MAGIC, TOKEN, 1, 1, 7)
numbers = st.integers(0, 2**63 - 1)
messages = st.one_of(
    st.none(),
    st.builds(wire.Chunk, st.integers(0, 1), numbers, st.binary(min_size=1)),
    st.builds(wire.State, numbers, numbers, numbers),
    st.builds(
        wire.Done, *[st.integers(0, 255)] * 3, numbers, numbers, st.tuples(numbers, numbers), st.text()
    ),
)
cuts = st.lists(st.integers(1, 100), min_size=1)


def encode(number, message):
    detail = 0
    match message:
        case wire.Chunk(detail, offset, data):
            frame, payload = Frame.DATA, wire.OFFSET.pack(offset) + data
        case wire.State(received, consumed, flags):
            frame, payload = Frame.STATE, wire.STATE.pack(received, consumed, flags)
        case wire.Done(errno, code, flags, before, after, produced, text):
            frame, payload = (
                Frame.DONE,
                wire.DONE.pack(errno, code, flags, before, after, *produced) + text.encode(),
            )
        case None:
            frame, payload = Frame.GONE, b""
    return wire.HEADER.pack(frame, detail, len(payload), number) + payload


def parse(data, sizes):
    parser = wire.Parser(TOKEN)
    for size in itertools.cycle(sizes):
        if not data:
            return
        yield from parser.feed(data[:size])
        data = data[size:]


@given(st.binary(), st.integers(0, 15), st.lists(st.tuples(numbers, messages)), cuts)
def test_messages_survive_stale_bytes_and_any_cutting(stale, torn, sent, sizes):
    data = stale + WELCOME[:torn] + WELCOME + b"".join(encode(*pair) for pair in sent)
    assert list(parse(data, sizes)) == [(0, wire.Welcome(1, True, 7)), *sent]


@given(st.lists(messages, min_size=1), st.lists(st.tuples(numbers, st.integers(0, 255))), cuts)
def test_damage_gives_messages_or_a_violation_however_it_is_cut(sent, damage, sizes):
    data = bytearray(b"".join(encode(1, message) for message in sent))
    for at, byte in damage:
        data[at % len(data)] = byte

    def until_violation(sizes):
        with contextlib.suppress(wire.Violation):
            yield from parse(WELCOME + data, sizes)

    assert list(until_violation(sizes)) == list(until_violation([1 << 20]))


def test_endless_noise_before_the_welcome_is_refused():
    with pytest.raises(wire.Violation, match="noise"):
        list(parse(bytes(wire.MAX_STALE + 1), [4 << 20]))
