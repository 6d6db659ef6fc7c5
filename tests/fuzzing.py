"""Seeded mutation. Each fuzzer has a short run, and one marked `slow` whose seed is `DSEC_FUZZ_SEED`."""

import os
import random

import pytest

EDGES = [
    0,
    1,
    2,
    255,
    4096,
    256 << 10,
    (256 << 10) + 1,
    *(2**n + d for n in (31, 32, 63) for d in (-1, 0)),
    2**64 - 1,
]


def fuzzer(rounds):
    """Gives a test `dice` and `rounds`."""
    seed = int(os.environ.get("DSEC_FUZZ_SEED", "1"))
    return pytest.mark.parametrize(
        ("dice", "rounds"),
        [
            pytest.param(random.Random(0), rounds, id="short"),
            pytest.param(random.Random(seed), 50 * rounds, id="long", marks=pytest.mark.slow),
        ],
    )


def number(dice, usual=0):
    """Mostly what is usual, so that a case gets past the first check."""
    return usual if dice.random() < 0.85 else dice.choice([*EDGES, usual + 1, max(usual - 1, 0)]) % 2**64


def mutate(dice, original, *, resize=True):
    data = bytearray(original)
    for _ in range(dice.choice([1, 1, 2, 5])):
        if not data:
            break
        at, other = dice.randrange(len(data)), dice.randrange(len(data))
        match dice.randrange(7 if resize else 4):
            case 0:
                data[at] ^= 1 << dice.randrange(8)
            case 1:
                data[at] = dice.randrange(256)
            case 2 | 3:
                at -= at % 4
                word = dice.choice(EDGES).to_bytes(8, "little")[: min(dice.choice([4, 8]), len(data) - at)]
                data[at : at + len(word)] = word
            case 4:
                del data[at:]
            case 5:
                del data[at : at + dice.randrange(1, 80)]
            case 6:
                data[at:at] = data[other : other + dice.randrange(1, 80)]
    return bytes(data)
