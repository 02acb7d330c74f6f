"""Host-side parallelism. Pillow, zlib, NumPy and XLA all release the interpreter lock, so threads are enough."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

A = TypeVar("A")
B = TypeVar("B")
WORKERS = min(16, os.cpu_count() or 1)


def ordered_map(function: Callable[[A], B], items: Iterable[A], workers: int = WORKERS) -> Generator[B, None, None]:
    """`map` on threads, with the caller's JAX device and precision. It runs at most `2 * workers` items ahead."""
    device, precision = jax.default_device.value, jax.default_matmul_precision.value

    def call(item: A) -> B:
        with jax.default_device(device), jax.default_matmul_precision(precision):  # Each thread has its own.
            return function(item)

    pool = ThreadPoolExecutor(workers)
    pending: collections.deque[Future[B]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(call, item))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
