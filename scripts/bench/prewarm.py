"""Repeating bursts of creates, on a node that pre-warms and on one that does not.

Nobody gives a hint. The first two bursts, from which the node learns, are not counted on either side.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator

import dsec
from dsec.spec import SpecFields
from scripts.bench import Figure
from scripts.bench._node import node_with
from scripts.bench._rivals import BASE

BURSTS = 3
KINDS: list[tuple[SpecFields, int, float]] = [
    ({"backend": "container"}, 32, 4),
    ({"isolation": "vm", "memory": "256M"}, 4, 8),
]
"""The fields, how many a burst has, and the seconds between two."""
_LEARNING = 2


def measure() -> Iterator[Figure]:
    for fields, count, gap in KINDS:
        p95s = []
        for settings in ("", "[density]\nprewarm = 0"):
            with node_with(settings):
                label, times = asyncio.run(_bursts(fields, count, gap if not settings else 0))
            p95s.append(statistics.quantiles(times, n=20, method="inclusive")[-1])
        warm, cold = p95s
        yield Figure(
            f"p95 of create, in bursts of {count} ({label})",
            f"{1000 * warm:.0f} ms",
            f"{1000 * cold:.0f} ms, with `prewarm = 0`",
            f"{cold / warm:.1f}× as low",
            "at least 3×",
            cold / warm >= 3,
        )


async def _bursts(fields: SpecFields, count: int, gap: float) -> tuple[str, list[float]]:
    times: list[float] = []

    async def create() -> dsec.AsyncSandbox:
        start = time.perf_counter()
        box = await client.create(BASE, **fields)
        times.append(time.perf_counter() - start)
        return box

    async with dsec.AsyncClient() as client:
        for n in range(_LEARNING + BURSTS):
            await asyncio.sleep(gap if n >= _LEARNING else min(gap, 1.5))
            boxes = await asyncio.gather(*(create() for _ in range(count)))
            for box in boxes:
                assert (await box.exec(["true"])).exit_code == 0
            info = await boxes[0].info()
            await asyncio.gather(*(box.close() for box in boxes))
    return info.backend + (", emulated" if info.notice else ""), times[_LEARNING * count :]
