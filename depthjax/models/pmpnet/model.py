"""The whole model (Fig. 2). Inside, depth is canonical and everything is on the 1/6 grid.

Movements are (x, y) fields `[B, H, W, 2]`, in cells of that grid.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthjax import losses, ops
from depthjax.models.interface import DepthOutput
from depthjax.models.layers import ConvexUpsampler, Head, conv, metres_per_canonical, network_input
from depthjax.models.pmpnet.pyramid import COARSE, FINE, Pyramid
from depthjax.models.pmpnet.window import SupportWindow, blend_over_window
from depthjax.models.uncertainty import HEAD, Uncertainty
from depthjax.views import View


def move(features: jax.Array, field: jax.Array) -> jax.Array:
    """Each cell takes the features from where its movement points."""
    return ops.bilinear_sample(features, ops.pixel_grid(*field.shape[1:3]) + field, padding="edge")


def soft_depth(logits: jax.Array, depth_range: tuple[float, float], *, geometric: bool = False) -> jax.Array:
    """Eq. 3: the mean of log-spaced depths under the softmax of `logits` `[..., S]`."""
    weights, bins = jax.nn.softmax(logits.astype(jnp.float32)), np.geomspace(*depth_range, logits.shape[-1])
    return jnp.exp((weights * np.log(bins)).sum(-1)) if geometric else (weights * bins).sum(-1)


class PMPNet(nn.Module):
    """Metric depth from one image. The defaults are for KITTI at 336x960.

    In training, `apply` needs `mutable=["batch_stats"]`.
    """

    canonical_focal: float = 558.0  # pixels
    depth_range: tuple[float, float] = (2.0, 100.0)  # of the bins, in canonical metres
    backbone: str = "residual"  # or "resnet18" or "dinov2"
    encoder_width: int = 32
    encoder_blocks: tuple[int, ...] = (1, 2, 4)
    features: int = 64
    shifts: int = 32  # and so depth bins; use fewer than the grid has columns
    movement: bool = True
    window: bool = True
    triangle_weight: float = 0.01  # At 1 the movements shrink towards zero, which satisfies Eq. 2.
    remat: bool = False
    dtype: Any = jnp.float32
    axis_name: str | None = None
    uncertainty: bool = False  # also predict each pixel's error
    geometric_mean: bool = False  # in Eq. 3, so that a little weight on a far bin does not carry a near pixel away
    guided: bool = False  # refine the cost volume with F1 beside it, and not by itself alone

    @nn.compact
    def __call__(
        self, image: jax.Array, camera: ops.Camera, view: View | None = None, *, train: bool = False
    ) -> DepthOutput:
        options = self.backbone, self.encoder_width, self.encoder_blocks, self.features, self.remat
        pyramid = Pyramid(*options, self.dtype, self.axis_name, name="pyramid")
        f1, f2 = pyramid(network_input(image, COARSE, self.dtype), train=train)
        fields: dict[str, jax.Array] = {}
        extras: dict[str, Any] = {}

        def layer(name: str, x: jax.Array) -> jax.Array:
            return conv(self.features, 3, self.dtype, name=name)(x)

        def moved(name: str, features: jax.Array, evidence: jax.Array) -> jax.Array:
            if not self.movement:
                return features
            fields[name] = conv(2, 3, self.dtype, name=name)(evidence).astype(jnp.float32)
            return move(features, fields[name])

        pm1 = moved("v1", f2, jnp.concatenate([f1, f2], -1))
        x = jnp.concatenate([pm1, f2], -1)
        if self.window:
            x, extras["window_points"] = SupportWindow(self.features, self.dtype, name="window")(x)
        else:
            x = layer("plain_window", x)
        x = nn.relu(x)
        x = moved("v2", x, x)  # PM2
        for index in range(3):
            x = nn.relu(layer(f"final_{index}", x))
        pm3 = moved("L", x, x)

        # Eq. 1. Shifts run both ways, so that a cell at either border still has half of them inside the image.
        cost = ops.correlation_volume(layer("match", pm3), f2, jnp.arange(self.shifts) - self.shifts // 2)
        evidence = jnp.concatenate([cost.astype(self.dtype), f1], -1) if self.guided else cost
        logits = cost + Head(self.features, self.shifts, self.dtype, name="aggregation")(evidence)
        depth = soft_depth(logits, self.depth_range, geometric=self.geometric_mean)
        if self.window:
            alpha = nn.sigmoid(self.param("alpha", nn.initializers.constant(-1.0), ()))
            depth = blend_over_window(depth, extras["window_points"], alpha)
        upsampler = ConvexUpsampler(self.features, FINE, self.dtype, name="upsampler")
        features = jnp.concatenate([f1, pm3], -1)
        log_depth, pixels = upsampler(jnp.log(depth), features), np.s_[:, : image.shape[1], : image.shape[2]]
        uncertainty = None
        if self.uncertainty:
            uncertainty = Uncertainty(self.features // 2, self.dtype, name=HEAD)(log_depth, features)[pixels]

        terms = {}
        if self.movement:
            lambdas = self.param("lambdas", nn.initializers.ones, (2,))
            error = losses.triangular_error(fields["v1"], fields["v2"], fields["L"], lambdas)
            terms["triangle"] = losses.masked_mean(error, weight=self.triangle_weight)
            # No movement at all satisfies Eq. 2, so the log shows whether the fields keep their size.
            for name, field in fields.items():
                terms[f"size_{name}"] = losses.masked_mean(jnp.linalg.norm(field, axis=-1), weight=0.0)
            extras["movements"] = fields
        metres = jnp.exp(log_depth[pixels]) * metres_per_canonical(camera, self.canonical_focal)
        return DepthOutput(metres, (), terms, extras, uncertainty)
