"""The one door to TensorFlow, which only the TFDS code, the tf.data pipeline and TensorBoard use."""

import contextlib
import functools
import os
from typing import Any

from depthjax.errors import InputError


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow with accelerators hidden, as it would otherwise take their memory from JAX."""
    # JAX sets this to 1, at which tf.data warns of "starvation" whenever a step is compiling.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    try:
        import tensorflow as tf
    except ImportError as error:
        raise InputError(
            f"TensorFlow is needed here, but does not import ({error}). To train without it, use "
            "--config.pipeline=memory --config.tensorboard=False."
        ) from error
    with contextlib.suppress(RuntimeError):  # The calling program already uses TensorFlow; its choice stands.
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_visible_devices([], "TPU")
    return tf
