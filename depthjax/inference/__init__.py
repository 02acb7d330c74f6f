"""From a stored model to depth for a user's own images."""

from depthjax.inference.model import DepthModel, load

__all__ = ["DepthModel", "load"]
