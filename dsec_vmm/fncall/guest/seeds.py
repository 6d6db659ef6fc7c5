"""The generators of random numbers that preloaded modules hold. Every fork would draw the same from them."""

from __future__ import annotations

import functools
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def find_reseeders() -> list[Callable[[], object]]:
    random, numpy, torch = map(sys.modules.get, ("random", "numpy.random", "torch"))
    found: list[Callable[[], object]] = []
    for thing in gc.get_objects():
        kind = type(thing)  # `isinstance` would wake lazy proxies
        if random and issubclass(kind, random.Random) and thing is not random._inst:  # it sees to its own
            found.append(thing.seed)
        elif numpy and issubclass(kind, getattr(numpy, "BitGenerator", ())):
            found.append(functools.partial(_reseed_bits, thing))
    if torch:
        found.append(torch.default_generator.seed)
    return found


def _reseed_bits(generator: Any) -> None:
    fresh = type(generator)()
    generator.__setstate__(fresh.__getstate__())
