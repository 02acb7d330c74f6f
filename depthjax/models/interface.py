"""What the training loop, the evaluator and the predictor expect of any model.

A model is a Flax linen module called as

    module(image, camera, view=None, *, train=False) -> DepthOutput

`image` is `[B, H, W, 3]`, floats in [0, 1], of any size. `camera` is in its pixels. Four attributes are optional:

- `second_view`: "right" to be given the stereo view in training, or "next" to be given the next frame always.
- `uncertainty`: true if the output has one.
- `dtype`: a field that receives the compute type.
- `axis_name`: a field that receives the name of the device axis in training, for batch statistics.
"""

import logging
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from depthjax.errors import InputError
from depthjax.losses import Term
from depthjax.ops import Camera
from depthjax.views import IDENTITY, View

log = logging.getLogger(__name__)
SAMPLING_RNG = "sampling"


@flax.struct.dataclass
class DepthOutput:
    """The result of every model."""

    depth: jax.Array  # [B, H, W], metres, float32, above zero
    intermediates: tuple[jax.Array, ...] = ()  # earlier estimates like `depth`, oldest first; the depth loss sees them
    losses: dict[str, Term] = flax.struct.field(default_factory=dict)  # the model's own terms
    extras: dict[str, Any] = flax.struct.field(default_factory=dict)  # internals; jit drops those that go unused
    uncertainty: jax.Array | None = None  # [B, H, W], the expected absolute error in log depth; training fits it


def blank_inputs(size: tuple[int, int], *, with_view: bool) -> tuple[jax.Array, Camera, View | None]:
    """A model's arguments for one black image, where only their shapes matter."""
    image = jnp.zeros((*size, 3))
    row = image, Camera.centred(float(size[1]), *size), View(image, IDENTITY) if with_view else None
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)


def check_output(model: str, output: Any, shape: tuple[int, ...]) -> None:
    """Raises unless `output` is a `DepthOutput` for images whose batch, height and width are `shape`."""
    if not isinstance(output, DepthOutput):
        raise InputError(f"{model} should return a depthjax.models.DepthOutput, not {type(output).__name__}")
    for field in ("depth", "intermediates", "uncertainty"):
        for values in jax.tree.leaves(getattr(output, field)):
            if values.shape != shape:
                raise InputError(f"{model}'s {field} has shape {values.shape}; it should be the images' {shape}")
    if (dtype := output.depth.dtype).itemsize < 4:
        log.warning(f"{model}'s depth is {dtype}, which rounds it; convert the last layer's output to float32")
    for name, term in output.losses.items():
        if not isinstance(term, Term):
            raise InputError(f"{model}'s loss {name!r} should come from depthjax.losses.masked_mean")
