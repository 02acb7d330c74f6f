"""From a stored model to depth for a user's own images."""

from depthjax.inference.exporting import export
from depthjax.inference.internals import internal_pictures
from depthjax.inference.model import DepthModel, load
from depthjax.inference.predict import predict_files
from depthjax.inference.scale import fit_scale

__all__ = ["DepthModel", "export", "fit_scale", "internal_pictures", "load", "predict_files"]
