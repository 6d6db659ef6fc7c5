"""Many requests to an origin at once."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_THREADS = 8

A = TypeVar("A")
B = TypeVar("B")


def in_parallel(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """As `Executor.map`, but it runs only a little ahead of its reader, so memory stays flat."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending = collections.deque[Future[B]]()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
