"""The virtual-view feature simulator (section 3.2): a stereo view's features from the reference view's alone.

Everything is on the feature grid. Depth is canonical, and shifts are in cells.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax import ops
from depthjax.models.interface import SAMPLING_RNG
from depthjax.models.layers import dense, fourier_features, position_features, small_init
from depthjax.ops.sampling import sample_shifted, shifted_columns, within


class Simulation(NamedTuple):
    """The virtual view."""

    features: jax.Array  # [B, H, W, C]
    weights: jax.Array  # [B, H, W, S], where each ray ends
    depths: jax.Array  # [S], of the samples
    shifts: jax.Array  # [B, S], from a ray's column to where each sample lies in the reference view

    @property
    def depth(self) -> jax.Array:
        """`[B, H, W]`: the depth that the weights imply, as a mean over inverse depth."""
        return 1 / (self.weights / self.depths).sum(-1)

    @property
    def in_frame(self) -> jax.Array:
        """`[B, H, W]`: whether the ray most likely ends inside the reference view."""
        width = self.weights.shape[2]
        return (self.weights * within(shifted_columns(self.shifts, width)[:, None], width)).sum(-1) > 0.5

    def surface_error(self, reference_depth: jax.Array) -> jax.Array:
        """`[B, H, W]`: how far, in log depth, each ray ends from the surface that `reference_depth` describes.

        This is not in the paper. With a feature loss alone the encoder learns to encode each cell's column, which
        any small shift reproduces, and the rays end far away whatever the scene.
        """
        surface = sample_shifted(1 / reference_depth[..., None], self.shifts)[..., 0]
        return (self.weights * jnp.abs(jnp.log(surface * self.depths))).sum(-1)


class Simulator(nn.Module):
    """Eq. 1 to 3."""

    hidden: int
    samples: int
    depth_range: tuple[float, float]
    dtype: Any

    @nn.compact
    def __call__(self, features: jax.Array, focal_baseline: jax.Array, *, train: bool) -> Simulation:
        """`focal_baseline` `[B]` is the shift at unit depth; it is negative for a view on the left."""
        _, height, width, _ = features.shape
        near, far = self.depth_range
        # One draw serves the whole batch, so all rays share their hat matrices and devices agree.
        offset = jax.random.uniform(self.make_rng(SAMPLING_RNG), (self.samples,)) if train else 0.5
        along = (jnp.arange(self.samples) + offset) / self.samples
        inverse_depth = 1 / near + along * (1 / far - 1 / near)
        shifts = focal_baseline[:, None] * inverse_depth

        # Eq. 1. The first layer commutes with interpolation, so it runs once per cell, not once per sample.
        cells = dense(self.hidden, self.dtype, name="feature")(features)
        cells += dense(self.hidden, self.dtype, use_bias=False, name="pixel")(position_features(height, width))
        distance = fourier_features(along[:, None] * 2 - 1, 5)
        x = nn.relu(sample_shifted(cells, shifts) + dense(self.hidden, self.dtype, name="distance")(distance))
        x = nn.relu(dense(self.hidden, self.dtype, name="hidden")(x))
        logits = dense(1, self.dtype, kernel_init=small_init, name="density")(x)[..., 0].astype(jnp.float32)
        # With i samples left, a density near 1 / i makes each equally likely to end the ray, so none starts hidden.
        density = nn.softplus(logits - jnp.log(jnp.arange(self.samples, 0, -1.0)))

        # Eq. 2 and 3. Spacing is in steps of inverse depth, in which the samples are even.
        spacing = jnp.diff(along, append=1.0) * self.samples
        weights = ops.rendering_weights(density, spacing, opaque_end=True)
        return Simulation(ops.render_rows(features, weights, shifts), weights, 1 / inverse_depth, shifts)
