"""Host-side parallelism. Pillow, zlib, NumPy and XLA all release the interpreter lock, so threads are enough."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")
WORKERS = min(16, os.cpu_count() or 1)


def ordered_map(function: Callable[[A], B], items: Iterable[A], workers: int = WORKERS) -> Generator[B, None, None]:
    """`map` on threads. It runs at most `2 * workers` items ahead, so memory stays bounded."""
    pool = ThreadPoolExecutor(workers)
    pending: collections.deque[Future[B]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
