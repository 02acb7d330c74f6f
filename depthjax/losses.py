"""Loss terms. Each is a sum and a count, so that the training step can divide over all devices at once.

Depth is `[B, H, W]` in metres, and 0 in the truth means no measurement. Features are `[B, H, W, C]`.
"""

import math
from collections.abc import Sequence

import flax.struct
import jax
import jax.numpy as jnp

from depthjax.errors import require_choice

DEPTH_LOSSES = ("l1", "log_l1", "abs_rel")
UNCERTAINTY_WEIGHT = 0.01  # Adam ignores the scale of the head's gradient; this keeps it out of the clipped norm.
_GRADIENT_STEPS = (1, 2, 4, 8)  # pixels
_STEEPEST = 8.0  # The most that `abs_rel` pulls on a pixel, as a multiple of what `log_l1` does.
_EXCLUDED = -1e9  # A logit that softmax ignores; -inf would make a fully masked row NaN.


@flax.struct.dataclass
class Term:
    """Adds `weight * total / count` to the loss. With weight 0 it is only logged."""

    total: jax.Array
    count: jax.Array
    weight: float = flax.struct.field(pytree_node=False, default=1.0)


def masked_mean(values: jax.Array, mask: jax.Array | bool = True, *, weight: float = 1.0) -> Term:
    """The term for the mean of `values` where `mask`, which broadcasts to them, is true."""
    mask = jnp.broadcast_to(jnp.asarray(mask, bool), values.shape)
    return Term(jnp.where(mask, values, 0).sum(dtype=jnp.float32), mask.sum(dtype=jnp.float32), weight)


def is_measured(truth: jax.Array) -> jax.Array:
    """Where the truth has a measurement. Renderers give the sky an infinite depth."""
    return (truth > 0) & (truth < jnp.inf)


def _log_error(prediction: jax.Array, truth: jax.Array) -> jax.Array:
    if prediction.ndim != 3 or truth.ndim != 3:
        raise ValueError(f"depth and truth must have shape [B, H, W], not {prediction.shape} and {truth.shape}")
    valid = is_measured(truth)
    return jnp.where(valid, jnp.log(prediction) - jnp.log(jnp.where(valid, truth, 1.0)), 0.0)


def _relative_error(log_error: jax.Array) -> jax.Array:
    """prediction / truth - 1. Far above the truth it grows only with the logarithm, or one stray pixel would rule."""
    excess = jax.nn.relu(log_error - math.log(_STEEPEST))
    return jnp.expm1(log_error - excess) + _STEEPEST * excess


def depth_error(prediction: jax.Array, truth: jax.Array, metric: jax.Array, kind: str) -> jax.Array:
    """Per-pixel L1 on depth, on log depth, or on depth relative to the truth; 0 without truth.

    Where `metric` `[B]` is false the truth has an unknown scale. The error is then L1 on log depth less the
    image's mean, whatever `kind` says, since an error in metres would depend on that scale.
    """
    require_choice("loss.depth", kind, DEPTH_LOSSES)
    valid = is_measured(truth)
    log_error = _log_error(prediction, truth)
    log_scale = log_error.sum((1, 2), keepdims=True) / jnp.maximum(valid.sum((1, 2), keepdims=True), 1)
    scaled = prediction - truth if kind == "l1" else _relative_error(log_error) if kind == "abs_rel" else log_error
    error = jnp.where(metric[:, None, None], scaled, log_error - log_scale)
    return jnp.where(valid, jnp.abs(error), 0.0)


def discounted(errors: Sequence[jax.Array], gamma: float) -> jax.Array:
    """V2Depth, Eq. 7: the last stage counts fully, and each earlier one `gamma` times the next."""
    weighted = [gamma**age * error for age, error in enumerate(reversed(errors))]
    return sum(weighted[1:], weighted[0])


def staged_depth_loss(
    stages: Sequence[jax.Array], truth: jax.Array, metric: jax.Array, *, kind: str, gamma: float
) -> Term:
    """The `discounted` depth error of all stages, over the measured pixels."""
    errors = [depth_error(depth, truth, metric, kind) for depth in stages]
    return masked_mean(discounted(errors, gamma), is_measured(truth))


def gradient_loss(prediction: jax.Array, truth: jax.Array, *, weight: float) -> Term:
    """How far the steps in log depth between measured pixels are from the truth's, at several distances.

    A blurred or misplaced depth edge costs most, and a wrong scale nothing.
    """
    error, measured, terms = _log_error(prediction, truth), is_measured(truth), []
    for residual, valid in ((error, measured), (error.swapaxes(1, 2), measured.swapaxes(1, 2))):
        for step in _GRADIENT_STEPS:
            both = valid[:, step:] & valid[:, :-step]
            terms.append(masked_mean(jnp.abs(residual[:, step:] - residual[:, :-step]), both, weight=weight))
    return jax.tree.map(lambda *parts: sum(parts), *terms)


def uncertainty_error(uncertainty: jax.Array, prediction: jax.Array, truth: jax.Array, metric: jax.Array) -> jax.Array:
    """The negative log-likelihood of a Laplace distribution on log depth, which is least at the mean absolute error."""
    error = depth_error(jax.lax.stop_gradient(prediction), truth, metric, "log_l1")
    return error / uncertainty + jnp.log(uncertainty)


def unit(features: jax.Array) -> jax.Array:
    """Features scaled to length one, in float32, with a finite gradient at zero."""
    features = features.astype(jnp.float32)
    return features * jax.lax.rsqrt(jnp.sum(features**2, -1, keepdims=True) + 1e-8)


def contrastive_error(
    simulated: jax.Array,
    real: jax.Array,
    reference: jax.Array,
    *,
    valid: jax.Array,
    shifted: jax.Array,
    temperature: float,
) -> jax.Array:
    """Symmetric InfoNCE `[B, H, W]` between simulated and real features of the second view.

    The positive is the same location. The negatives are the row's other `valid` locations and, where the views are
    `shifted` by more than a cell, the reference view's feature at that location.
    """
    simulated, real, reference = unit(simulated), unit(real), unit(reference)
    logits = jnp.einsum("byxc,byuc->byxu", simulated, real) / temperature
    positive = jnp.sum(simulated * real, -1) / temperature

    def one_way(anchor: jax.Array, row_logits: jax.Array) -> jax.Array:
        same_view = jnp.where(shifted, jnp.sum(anchor * reference, -1) / temperature, _EXCLUDED)
        row = jax.nn.logsumexp(jnp.where(valid[..., None, :], row_logits, _EXCLUDED), -1)
        return jnp.logaddexp(row, same_view) - positive

    error = (one_way(simulated, logits) + one_way(real, jnp.swapaxes(logits, -1, -2))) / 2
    return jnp.where(valid, error, 0.0)


def feature_squared_error(simulated: jax.Array, real: jax.Array) -> jax.Array:
    """The MSE form of the simulator's loss, `[B, H, W]`. The target is fixed, or the encoder could collapse."""
    return jnp.mean((simulated.astype(jnp.float32) - jax.lax.stop_gradient(real).astype(jnp.float32)) ** 2, -1)


def triangular_error(v1: jax.Array, v2: jax.Array, line: jax.Array, lambdas: jax.Array) -> jax.Array:
    """PMPNet, Eq. 2: per component, how far the two movements are from combining into the straight line."""
    return jnp.abs(lambdas[0] * v1 + lambdas[1] * v2 - line)
