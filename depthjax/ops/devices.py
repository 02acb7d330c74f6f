"""What suits the device: which of two equal forms, and which sizes."""

from typing import Any

import jax
import jax.numpy as jnp

ALIGNMENT = 8  # Tensor cores take sizes in multiples of this.

# True while depthjax traces a program that it runs itself. That one is never exported or differentiated from outside,
# so it may take forms for one kind of device, even with no forward derivative and no gradient under vmap.
final_program = jax.make_user_context(False)


def aligned(x: jax.Array, axis: int, multiple: int = ALIGNMENT) -> jax.Array:
    """`x` with zeros appended along an axis, up to the next multiple."""
    shape = list(x.shape)
    shape[axis] = -shape[axis] % multiple
    # jax2onnx cannot convert `jnp.pad` with zeros for a batch of any size.
    return jnp.concatenate([x, jnp.zeros(shape, x.dtype)], axis) if shape[axis] else x


def gpu_forms(dtype: Any) -> bool:
    """Whether arrays of this type take the forms made for a GPU.

    Exports are float32, and must suit every device. On a CPU, bfloat16 is a rehearsal for a GPU.
    """
    return dtype == jnp.bfloat16 and jax.default_backend() != "tpu"


def final_on_cuda(capability: float = 1) -> bool:
    """Whether this is a `final_program` for an NVIDIA GPU with at least that compute capability."""
    return final_program.value and cuda_capability() >= capability


_barrier = jax.custom_jvp(jax.lax.optimization_barrier)
_barrier.defjvp(lambda primals, tangents: (*primals, *tangents))


def unfused(x: jax.Array) -> jax.Array:
    """`x`. Outside a gradient a GPU then stores it, instead of merging what computes it with what reads it."""
    return _barrier(x) if final_on_cuda() else x


def row_major(x: jax.Array) -> jax.Array:
    """`x`. On a GPU, the layout that suits its reader then does not spread to all that computed it."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape) if final_on_cuda() else x


def cuda_capability() -> float:
    """The compute capability of this process's NVIDIA GPU, or 0 if it computes on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0
