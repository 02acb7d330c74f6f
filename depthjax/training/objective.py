"""The loss terms that a recipe puts on any model's output."""

import jax.numpy as jnp
from ml_collections import ConfigDict

from depthjax import losses, photometric
from depthjax.data.batches import Batch
from depthjax.models import DepthOutput


def recipe_terms(output: DepthOutput, batch: Batch, settings: ConfigDict) -> dict[str, losses.Term]:
    """The terms of a config's `loss` section, by name."""
    stages, measured = (*output.intermediates, output.depth), losses.is_measured(batch.depth)
    terms = {
        "depth": losses.staged_depth_loss(stages, batch.depth, batch.metric, kind=settings.depth, gamma=settings.gamma)
    }
    if settings.gradient:
        terms["gradient"] = losses.gradient_loss(output.depth, batch.depth, weight=settings.gradient)
    if settings.photometric and batch.view:
        errors = [photometric.stereo_error(depth, batch.image, batch.camera, batch.view, ~measured) for depth in stages]
        error = losses.discounted(errors, settings.gamma)
        terms["photometric"] = losses.masked_mean(error, jnp.asarray(batch.view.present), weight=settings.photometric)
    if output.uncertainty is not None:
        error = losses.uncertainty_error(output.uncertainty, output.depth, batch.depth, batch.metric)
        terms["uncertainty"] = losses.masked_mean(error, measured, weight=losses.UNCERTAINTY_WEIGHT)
    return terms
