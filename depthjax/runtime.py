"""Process-wide JAX settings."""

import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from depthjax import files
from depthjax.errors import require_choice

log = logging.getLogger(__name__)


def enable_compilation_cache() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a directory or turned the cache off."""
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.config.values["jax_enable_compilation_cache"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX looks for a cache only once, at its first compilation.


def compute_dtype(name: str) -> Any:
    """The type that networks compute in."""
    require_choice("dtype", name, ("auto", "bfloat16", "float32"))
    on_cpu = name == "auto" and jax.default_backend() == "cpu"
    return jnp.float32 if on_cpu or name == "float32" else jnp.bfloat16


def host_device() -> jax.Device:
    """This process's CPU, unless JAX_PLATFORMS leaves it out: then its first device."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def unrolls_loops() -> bool:
    """On CPU, convolution gradients inside a rolled loop are over ten times slower."""
    return jax.default_backend() == "cpu"


def report_idle_gpu(devices: Path = Path("/dev")) -> None:
    """Warns if the machine has an NVIDIA GPU and JAX runs on the CPU."""
    if jax.default_backend() == "cpu" and any(devices.glob("nvidia[0-9]*")):
        log.warning(
            "This machine has an NVIDIA GPU, but JAX is using the CPU. Install depthjax with its cuda extra, and "
            "check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
