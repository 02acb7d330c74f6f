"""Which of two equal forms suits the device."""

from typing import Any

import jax
import jax.numpy as jnp


def gpu_forms(dtype: Any) -> bool:
    """Whether arrays of this type take the forms that are fastest on a GPU.

    Exports are float32, and must suit every device. On a CPU, bfloat16 is a rehearsal for a GPU.
    """
    return dtype == jnp.bfloat16 and jax.default_backend() != "tpu"


def cuda_capability() -> float:
    """The compute capability of this process's NVIDIA GPU, or 0 if it computes on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0.0
