import collections
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec import InvalidSpec
from dsec_fs.cache.pieces import Piece, head_piece
from dsec_fs.peers import wire
from dsec_fs.peers.addresses import Address, parse_address
from dsec_fs.peers.group import rank

pieces = st.builds(
    Piece,
    st.binary(min_size=32, max_size=32),
    st.binary(min_size=12, max_size=12),
    st.integers(0, 1 << 32),
    st.integers(1, 1 << 18),
)


@given(st.lists(pieces, max_size=20), st.lists(st.binary()))
def test_messages_come_back_as_they_were_sent(wanted, frames):
    assert wire.parse_pieces(wire.encode_pieces(wanted)) == wanted
    assert wire.parse_frames(wire.encode_frames(frames), len(frames)) == frames


@given(st.binary(max_size=200), st.integers(0, 3))
def test_junk_is_refused_or_means_just_what_it_says(junk, count):
    with contextlib.suppress(wire.BadMessage):
        assert wire.encode_frames(wire.parse_frames(junk, count)) == junk
    with contextlib.suppress(wire.BadMessage):
        assert len(wire.encode_pieces(wire.parse_pieces(junk))) == len(junk)


@pytest.mark.parametrize(
    "wanted",
    [
        [Piece(b"n" * 32, b"p" * 12, 0, 1 << 30)],
        [Piece(b"n" * 32, b"p" * 12, 0, 1 << 18)] * 33,
        [Piece(b"n" * 32, b"p" * 12, 0, 1)] * 513,
        [Piece(b"n" * 32, b"../x", 0, 1)],
        [head_piece("0" * 64)] * 2,
    ],
)
def test_a_request_past_a_limit_is_refused(wanted):
    with pytest.raises(wire.BadMessage):
        wire.parse_pieces(wire.encode_pieces(wanted))


def test_every_spelling_of_an_address_is_one_peer():
    spellings = ["node-1:7000", "http://node-1:7000", " HTTP://Node-1:7000/\r\n"]
    assert set(map(parse_address, spellings)) == {Address("node-1", 7000)}
    assert str(parse_address("http://[::1]:80")) == "[::1]:80"


@pytest.mark.parametrize(
    "text", ["", "a", "a:0", "a:99999", "a:1/b", "u@a:1", "a b:1", "a\r\nb:1", "a..b:1", "[:1"]
)
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(InvalidSpec, match="not an address"):
        parse_address(text)


def test_owners_are_spread_evenly_and_a_peer_that_leaves_moves_only_its_own():
    peers = [Address(f"node{number}", 7000) for number in range(8)]
    packs = [number.to_bytes(12) for number in range(4000)]
    before = [rank(pack, peers)[0] for pack in packs]
    after = [rank(pack, reversed(peers[1:]))[0] for pack in packs]
    assert all(400 < share < 600 for share in collections.Counter(before).values())
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {peers[0]}
