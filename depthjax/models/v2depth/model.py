"""The whole model (Fig. 2). Inside, depth is canonical and on the feature grid; the output is metres per pixel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax import losses, ops
from depthjax.errors import InputError, require_choice
from depthjax.models.interface import DepthOutput
from depthjax.models.layers import ConvexUpsampler, Head, conv, metres_per_canonical, network_input, traced_once
from depthjax.models.uncertainty import HEAD, Uncertainty
from depthjax.models.v2depth.encoder import STRIDE, Encoder
from depthjax.models.v2depth.refiner import Refiner, pooled_grid
from depthjax.models.v2depth.simulator import Simulator
from depthjax.ops.cameras import over_grid
from depthjax.views import View

_LOG_LIMIT = 6.0  # Depth stays within a factor of 400 of the middle of the range: above zero, and finite.


class _Match(NamedTuple):
    """The view that the refiner compares the reference with."""

    warp: Callable[[jax.Array], jax.Array]  # canonical depth -> its features, in the reference view
    translation: jax.Array  # [B, 3]
    losses: dict[str, losses.Term]
    extras: dict[str, jax.Array]


def _bounded(log_depth: jax.Array) -> jax.Array:
    """Clips the value and passes the gradient, so that an estimate at the bound can come back."""
    return log_depth + jax.lax.stop_gradient(jnp.clip(log_depth, -_LOG_LIMIT, _LOG_LIMIT) - log_depth)


class V2Depth(nn.Module):
    """Metric depth from one image. The defaults are for KITTI at 320x960.

    In training, `apply` needs `rngs={"sampling": key}` and `mutable=["batch_stats"]`.
    """

    canonical_focal: float = 558.0  # pixels
    depth_range: tuple[float, float] = (2.0, 100.0)  # of the ray samples, in canonical metres
    virtual_baseline: float = 0.54  # metres
    encoder_width: int = 64
    encoder_blocks: tuple[int, ...] = (2, 2, 2, 2)
    features: int = 128
    hidden: int = 128
    ray_samples: int = 32
    stages: int = 3  # 0 leaves the initial depth predictor alone
    iterations: int = 4
    per_channel_cost: bool = False
    attention: bool = True
    temporal: bool = False  # match against the next frame instead of a virtual view
    view_loss: str = "contrastive"  # or "mse", or "none", which needs no second view
    view_loss_weight: float = 0.1
    surface_weight: float = 0.1  # ties the rays to the initial depth; the paper has no such term
    temperature: float = 0.1
    remat: bool = False  # recompute activations in the backward pass, to save memory
    dtype: Any = jnp.float32
    axis_name: str | None = None
    backbone: str = "resnet18"  # or "dinov2"
    shared_encoder: bool = False  # derive the context from the features, instead of from a second backbone
    attention_stride: int = 1  # pools keys and values by this, which divides the attention's cost by its square
    uncertainty: bool = False  # also predict each pixel's error
    refinements: int | None = None  # iterations in all outside training; by default stages * iterations

    @property
    def second_view(self) -> str | None:
        """The view that the data should supply."""
        if self.stages and self.temporal:
            return "next"
        return "right" if self.stages and self.view_loss != "none" else None

    @nn.nowrap
    def _schedule(self, train: bool) -> list[int]:
        """The number of iterations in each stage."""
        if train or self.refinements is None:
            return [self.iterations] * self.stages
        return [self.refinements] if self.refinements else []

    @nn.compact
    def __call__(
        self, image: jax.Array, camera: ops.Camera, view: View | None = None, *, train: bool = False
    ) -> DepthOutput:
        require_choice("model.view_loss", self.view_loss, ("contrastive", "mse", "none"))
        x = network_input(image, STRIDE, self.dtype)
        batch, height, width, _ = image.shape
        middle = math.sqrt(math.prod(self.depth_range))
        scale = metres_per_canonical(camera, self.canonical_focal)
        backbone = self.backbone, self.encoder_width, self.encoder_blocks
        encoder = functools.partial(Encoder, *backbone, remat=self.remat, dtype=self.dtype, axis_name=self.axis_name)
        upsampler = functools.partial(ConvexUpsampler, self.hidden, STRIDE, self.dtype)

        def metres(log_depth: jax.Array) -> jax.Array:
            return jnp.exp(log_depth) * middle * scale

        feature_net = encoder(self.features, name="feature_net")
        if view is None or self.second_view is None:
            reference, second = feature_net(x, train=train), None
        else:
            # One pass for both views. Only the reference enters the batch statistics, so nothing leaks into it.
            both = jnp.concatenate([x, network_input(view.image, STRIDE, self.dtype)])
            reference, second = jnp.split(feature_net(both, train=train, counted=batch), 2)

        log_depth = _bounded(Head(self.hidden, 1, self.dtype, name="depth_head")(reference)[..., 0])
        estimates = [upsampler(name="initial_upsampler")(log_depth, reference)]
        terms: dict[str, losses.Term] = {}
        extras: dict[str, Any] = {"reference_features": reference}
        if schedule := self._schedule(train):
            if self.temporal:
                match = self._next_frame(reference, second, camera, view)
            else:
                initial = jax.lax.stop_gradient(jnp.exp(log_depth) * middle)
                match = self._virtual_view(reference, second, initial, scale, view, train)
            refiner_class: Any = nn.remat(Refiner) if self.remat else Refiner
            refiner = refiner_class(
                self.hidden, self.hidden // 2, self.attention, self.attention_stride, self.dtype, name="refiner"
            )
            if self.shared_encoder:
                context_features = conv(2 * self.hidden, 3, self.dtype, name="context_head")(nn.relu(reference))
            else:
                context_features = encoder(2 * self.hidden, name="context_net")(x, train=train)
            state, context = refiner.start(context_features, match.translation / self.virtual_baseline)
            iterate, upsample = traced_once(refiner), upsampler(name="upsampler")
            trail, costs = [log_depth], []
            for iterations in schedule:
                log_depth = jax.lax.stop_gradient(log_depth)
                for _ in range(iterations):
                    warped = match.warp(jnp.exp(log_depth) * middle)
                    cost = ops.cost_map(reference, warped, per_channel=self.per_channel_cost)  # Eq. 5
                    # Per channel, so that the refiner's input does not grow with the width.
                    cost = cost if self.per_channel_cost else cost * self.features**-0.5
                    state, change = iterate(state, context, cost, log_depth)
                    log_depth = _bounded(log_depth + change)  # Eq. 4
                    trail.append(log_depth)
                    costs.append(cost.mean(-1))
                estimates.append(upsample(log_depth, state))
            terms = match.losses
            extras |= match.extras | {
                "iteration_depths": jnp.stack([metres(step) for step in trail], 1),
                "cost_maps": jnp.stack(costs, 1),
            }
            if context.attention is not None:
                grid = reference.shape[1:3]
                extras["attention"] = {
                    "query": context.attention.query.reshape(batch, *grid, -1),
                    "key": context.attention.key.reshape(batch, *pooled_grid(grid, self.attention_stride), -1),
                }
        *earlier, depth = (metres(estimate[:, :height, :width]) for estimate in estimates)
        uncertainty = None
        if self.uncertainty:
            error_head = Uncertainty(self.hidden // 2, self.dtype, name=HEAD)
            uncertainty = error_head(estimates[-1], reference)[:, :height, :width]
        return DepthOutput(depth, tuple(earlier), terms, extras, uncertainty)

    @nn.nowrap
    def _virtual_view(
        self,
        reference: jax.Array,
        real: jax.Array | None,
        initial: jax.Array,
        scale: jax.Array,
        view: View | None,
        train: bool,
    ) -> _Match:
        baseline = jnp.full(reference.shape[0], self.virtual_baseline)
        if view is not None and real is not None and train:
            # Simulate the view that the loss can compare with. Outside training the pose is the model's constant.
            baseline = jnp.where(view.present, view.pose.baseline, baseline)
        focal_baseline = self.canonical_focal / STRIDE * baseline
        simulator = Simulator(self.features // 2, self.ray_samples, self.depth_range, self.dtype, name="simulator")
        virtual = simulator(reference, focal_baseline, train=train)
        terms = {}
        extras = {
            "simulated_features": virtual.features,
            "simulated_depth": virtual.depth * scale,
        }
        if self.surface_weight:
            terms["surface"] = losses.masked_mean(virtual.surface_error(initial), weight=self.surface_weight)
        if view is not None and real is not None:
            valid = virtual.in_frame & jnp.asarray(view.present)[..., None, None]
            if self.view_loss == "mse":
                error = losses.feature_squared_error(virtual.features, real)
            else:
                # By the supervised estimate. The simulator could escape this negative by shrinking its own shift.
                shifted = jnp.abs(over_grid(focal_baseline) / initial) > 1
                error = losses.contrastive_error(
                    virtual.features, real, reference, valid=valid, shifted=shifted, temperature=self.temperature
                )
            terms[self.view_loss] = losses.masked_mean(error, valid, weight=self.view_loss_weight)
            extras["second_features"] = real

        def warp(depth: jax.Array) -> jax.Array:
            return ops.warp_rows(virtual.features, over_grid(focal_baseline) / depth)[0]

        return _Match(warp, ops.Pose.stereo(baseline).translation, terms, extras)

    @nn.nowrap
    def _next_frame(
        self, reference: jax.Array, following: jax.Array | None, camera: ops.Camera, view: View | None
    ) -> _Match:
        if view is None or following is None:
            raise InputError("the temporal model needs the next frame as well as the image")
        motion = Head(self.hidden, 6, self.dtype, name="pose_head")(jnp.concatenate([reference, following], -1))
        motion = motion.mean((1, 2))
        # Between video frames a camera turns by hundredths of a radian and moves by about a metre.
        estimated = ops.Pose.from_rotation_vector(0.01 * motion[:, :3], motion[:, 3:])
        posed = jnp.asarray(view.posed)[..., None]
        pose = ops.Pose(
            jnp.where(posed[..., None], view.pose.rotation, estimated.rotation),
            jnp.where(posed, view.pose.translation, estimated.translation),
        )
        scale = metres_per_canonical(camera, self.canonical_focal)
        present = jnp.asarray(view.present)[..., None, None, None]

        def warp(depth: jax.Array) -> jax.Array:
            warped, _ = ops.warp(following, depth * scale, camera.resized(1 / STRIDE, 1 / STRIDE), pose)
            return jnp.where(present, warped, reference)  # No next frame, no cost.

        return _Match(warp, pose.translation, {}, {"second_features": following})
