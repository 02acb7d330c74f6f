"""Metric depth from one image, in JAX.

Submodules load on first use, so that `import depthjax.ops` costs no more than JAX, and `--help` is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

from depthjax.errors import InputError

if TYPE_CHECKING:
    from depthjax import config, data, evaluation, inference, losses, models, ops, training
    from depthjax.inference import load

__version__ = "0.9.5"
__all__ = ["InputError", "config", "data", "evaluation", "inference", "load", "losses", "models", "ops", "training"]


def __getattr__(name: str) -> Any:
    if name == "load":
        return importlib.import_module("depthjax.inference").load
    if name in __all__:
        return importlib.import_module(f"depthjax.{name}")
    raise AttributeError(f"module 'depthjax' has no attribute {name!r}")
