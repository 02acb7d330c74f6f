"""The compiled network, and weights prepared for it once instead of at every call."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from depthjax.framing import Framing
from depthjax.models import DepthOutput, registry
from depthjax.models.backbones.resnet import NORM_EPSILON, NORMS
from depthjax.models.caching import per_module
from depthjax.ops import Camera
from depthjax.ops.devices import final_program
from depthjax.resizing import resize_bilinear, resize_on_device
from depthjax.tuning import as_one_graph, tuned
from depthjax.views import View

Flat = dict[tuple[str, ...], Any]  # arrays by path
Maps = tuple[jax.Array, jax.Array | None]  # depth, and its uncertainty
_OHWI = "ohwi_kernel"  # A convolution's kernel in cuDNN's order. XLA cancels the transposition back to Flax's.


def apply(module: nn.Module, variables: Any, image: jax.Array, camera: Camera, view: View | None = None) -> DepthOutput:
    """Runs a module on images with values from 0 to 255."""
    view = view and view._replace(image=view.image.astype(jnp.float32) / 255)
    output: Any = module.apply(variables, image.astype(jnp.float32) / 255, camera, view)
    return output


def _as_variables(weights: Any) -> Any:
    """`served` weights in the form that Flax reads."""
    flat = traverse_util.flatten_dict(weights)
    for path in [path for path in flat if path[-1] == _OHWI]:
        flat[*path[:-1], "kernel"] = jnp.moveaxis(flat.pop(path), 0, -1)
    return traverse_util.unflatten_dict(flat)


def _maps(output: DepthOutput, uncertainty: bool) -> Maps:
    """A user's model may give another type, in which resizing would round again."""
    return jax.tree.map(lambda x: x.astype(jnp.float32), (output.depth, output.uncertainty if uncertainty else None))


def apply_framed(
    module: nn.Module, framing: Framing, variables: Any, images: jax.Array, focal_px: ArrayLike, *, uncertainty: bool
) -> Maps:
    """Depth, and its uncertainty if asked for, at the size of `images` `[B, H, W, 3]`, whatever that is."""
    framed, images = functools.partial(_framed, module, framing, uncertainty=uncertainty), jnp.asarray(images)
    if (sharding := jax.typeof(images).sharding).mesh.explicit_axes:
        # That is `jax.make_mesh`'s default, under which each pad and gather would have to state its sharding.
        framed = jax.sharding.auto_axes(framed, out_sharding=sharding.update(spec=PartitionSpec(sharding.spec[0])))
    return framed(variables, images, jnp.asarray(focal_px, jnp.float32))


def _framed(
    module: nn.Module, framing: Framing, variables: Any, images: jax.Array, focal_px: jax.Array, *, uncertainty: bool
) -> Maps:
    batch, height, width, _ = images.shape
    # The placement depends on fx / fy alone, so it does not need the focal length's value.
    place = framing.for_prediction((height, width), Camera.centred(1.0, height, width))
    camera = place.camera(Camera.centred(focal_px, height, width))
    canvas = jnp.pad(resize_on_device(images, place.size), [(0, 0), *place.padding(), (0, 0)], mode="edge")
    output = apply(module, variables, canvas, Camera(*(jnp.broadcast_to(field, (batch,)) for field in camera)))
    return jax.tree.map(lambda x: resize_bilinear(x[:, *place.window], (height, width)), _maps(output, uncertainty))


@per_module
def framed_network(module: nn.Module, framing: Framing, *, uncertainty: bool = False) -> Callable[..., Maps]:
    """`apply_framed`, compiled for each shape, from `served` weights, images and focal lengths."""

    def maps(weights: Any, images: jax.Array, focal_px: jax.Array) -> Maps:
        with final_program(True):
            return apply_framed(module, framing, _as_variables(weights), images, focal_px, uncertainty=uncertainty)

    return as_one_graph(jax.jit(maps))


@per_module
def network(module: nn.Module, *, uncertainty: bool = False) -> Callable[..., Maps]:
    """Depth, and its uncertainty if asked for, from `served` weights and `apply`'s other arguments.

    New weights do not compile it again.
    """

    def maps(weights: Any, image: jax.Array, camera: Camera, view: View | None) -> Maps:
        with final_program(True):
            return _maps(apply(module, _as_variables(weights), image, camera, view), uncertainty)

    return tuned(jax.jit(maps))


def folded(variables: Any) -> Flat:
    """A built-in model's parameters, on the host, with each batch norm folded into the convolution before it."""
    params, stats = (
        traverse_util.flatten_dict(jax.device_get(variables.get(kind, {}))) for kind in ("params", "batch_stats")
    )
    for *parent, conv, _ in [path for path in params if path[-1] == "kernel" and path[-2] in NORMS]:
        norm = (*parent, NORMS[conv])
        gain = params.pop((*norm, "scale")) / np.sqrt(stats[*norm, "var"] + NORM_EPSILON)
        params[*parent, conv, "kernel"] = params[*parent, conv, "kernel"] * gain
        params[*parent, conv, "bias"] = params.pop((*norm, "bias")) - stats[*norm, "mean"] * gain
    return params


def _place_of(variables: Any) -> Sharding | None:
    """A whole copy on each device that a user has put `variables` on, if any."""
    if not getattr(first := jax.tree.leaves(variables)[0], "committed", False):
        return None
    return first.sharding.update(spec=PartitionSpec()) if isinstance(first.sharding, NamedSharding) else first.sharding


def served(module: Any, variables: Any, platform: str | None = None) -> Any:
    """`variables` as `network` runs fastest with them on `platform`, by default this process's.

    Only of a built-in model is it known how each array is used. The work is done on the host, since a device would
    compile a program for each shape.
    """
    if type(module) not in registry.BUILT_IN.values() or module.dtype == jnp.float32:
        return variables
    params, on_gpu = folded(variables), (platform or jax.default_backend()) == "gpu"
    for path in [path for path in params if (*path[:-1], "kernel") in params]:
        params[path] = params[path].astype(module.dtype)
        if on_gpu and params[path].ndim == 4:
            params[*path[:-1], _OHWI] = np.ascontiguousarray(np.moveaxis(params.pop(path), -1, 0))
    return jax.device_put({"params": traverse_util.unflatten_dict(params)}, _place_of(variables))
