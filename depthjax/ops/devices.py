"""Which of two equal forms suits the device."""

from typing import Any

import jax
import jax.numpy as jnp

# True while depthjax traces a program that it runs itself. Nothing will export or transform that one, so it may take
# forms for one kind of device, even with no forward derivative and no gradient under vmap.
final_program = jax.make_user_context(False)


def gpu_forms(dtype: Any) -> bool:
    """Whether arrays of this type take the forms made for a GPU.

    Exports are float32, and must suit every device. On a CPU, bfloat16 is a rehearsal for a GPU.
    """
    return dtype == jnp.bfloat16 and jax.default_backend() != "tpu"


def final_on_cuda(capability: float = 1) -> bool:
    """Whether this is a `final_program` for an NVIDIA GPU with at least that compute capability."""
    return final_program.value and cuda_capability() >= capability


def cuda_capability() -> float:
    """The compute capability of this process's NVIDIA GPU, or 0 if it computes on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0
