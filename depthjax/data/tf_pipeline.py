"""The tf.data pipeline: parallel reads, batching and prefetching over a dataset of any size."""

from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np

from depthjax.data.batches import Batch
from depthjax.errors import InputError
from depthjax.lazy_tensorflow import tensorflow
from depthjax.threads import WORKERS


def tf_batches(
    row: Callable[[int], Batch], indices: Callable[[int], Sequence[int]], start: int
) -> Generator[Batch, None, None]:
    """Batches from step `start` on. `row` reads one, by its index."""
    tf = tensorflow()
    template, structure = jax.tree.flatten(row(indices(start)[0]))
    rows = len(indices(start))

    def load(position: np.int64) -> list[np.ndarray | bytes]:
        step, place = divmod(int(position), rows)
        try:
            return [b"", *jax.tree.leaves(row(indices(step)[place]))]
        except InputError as error:  # As data, since TensorFlow would bury the message in its own.
            return [str(error).encode(errors="replace"), *template]

    types = [tf.string, *(tf.as_dtype(leaf.dtype) for leaf in template)]
    pipeline = (
        tf.data.Dataset.counter(start * rows)
        .map(lambda position: tf.numpy_function(load, [position], types), WORKERS, deterministic=True)
        .batch(rows)
        .prefetch(4)
    )
    for problems, *leaves in pipeline.as_numpy_iterator():
        if problem := next(filter(None, problems), None):
            raise InputError(problem.decode())
        yield jax.tree.unflatten(structure, leaves)
