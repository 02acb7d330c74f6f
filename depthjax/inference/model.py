"""A trained model, ready to predict."""

import dataclasses
import functools
import logging
import operator
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.errors import FlaxError
from jax.typing import ArrayLike
from PIL import Image

from depthjax import files, images, runtime
from depthjax.errors import InputError, about
from depthjax.inference.focal import Focal, choose_focal, exif_focal
from depthjax.inference.serving import apply, apply_framed, framed_network, network, served
from depthjax.models import V2Depth, registry
from depthjax.models.interface import blank_inputs
from depthjax.ops import Camera
from depthjax.resizing import Size, resize_bilinear
from depthjax.storage import weights
from depthjax.storage.description import Description
from depthjax.threads import ordered_map
from depthjax.views import View

log = logging.getLogger(__name__)
_MOST_ITERATIONS = 64  # They are unrolled, so each adds to the time to compile.
_PREPARING = threading.Lock()  # Or each thread would prepare its own weights.
_DECODING = [threading.Lock() for _ in range(31)]  # A Pillow image reads its file lazily, and is not thread-safe.
ImageLike = np.ndarray | jax.Array | Image.Image | str | os.PathLike[str]
Maps = tuple[np.ndarray, np.ndarray | None]  # depth, and its uncertainty


def decode(image: ImageLike) -> tuple[np.ndarray, Focal | None]:
    """The upright RGB pixels of a file, a Pillow image or an array, and its focal length by EXIF."""
    if isinstance(image, str | os.PathLike):
        with images.opened(Path(image).expanduser()) as opened:
            return images.upright_rgb(opened), exif_focal(opened)
    with images.explained("the image"):
        if isinstance(image, Image.Image):
            images.require_size("the image", image.height, image.width)
            with _DECODING[id(image) % len(_DECODING)]:
                return images.upright_rgb(image), exif_focal(image)
        pixels = np.asarray(image)
        if (
            pixels.dtype not in (np.uint8, np.uint16)
            or pixels.ndim < 2
            or pixels.shape[2:] not in ((), (1,), (3,), (4,))
        ):
            raise InputError(f"an image array should be uint8 of shape [H, W, 3], not {pixels.dtype} of {pixels.shape}")
        images.require_size("the image", *pixels.shape[:2])
        colours = np.atleast_3d(pixels)[..., :3]
        colours = images.eight_bit(colours) if pixels.dtype == np.uint16 else colours
    return np.broadcast_to(colours, (*pixels.shape[:2], 3)), None


def _one_each(focal_px: Any, count: int) -> list[Any]:
    focals = np.asarray(focal_px).tolist() if np.ndim(focal_px) else [focal_px] * count
    if len(focals) != count:
        raise InputError(f"there are {count} images and {len(focals)} focal lengths")
    return focals


@functools.lru_cache(16)
def _on_device(*focals: float) -> jax.Array:
    """A stream's focal lengths rarely change, and each copy to a GPU delays the call."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(focals, np.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class DepthModel:
    """A Flax module, its variables, and how images are fed to it."""

    module: nn.Module
    variables: Any = dataclasses.field(repr=False)
    description: Description = dataclasses.field(repr=False)

    @property
    def served_weights(self) -> Any:
        """`variables` in the form that the compiled networks take, prepared again only if an array was replaced."""
        leaves, kept = jax.tree.leaves(self.variables), vars(self)
        with _PREPARING:
            earlier = kept.get("_leaves")
            if earlier is None or len(leaves) != len(earlier) or any(map(operator.is_not, leaves, earlier)):
                with jax.ensure_compile_time_eval():  # A first use under jit must not keep its tracers.
                    kept.update(_served=served(self.module, self.variables), _leaves=leaves)
            return kept["_served"]

    def _run(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        """Looking for a replaced array takes tens of microseconds, so it is done while the device works."""
        maps = compiled(used := vars(self).get("_served") or self.served_weights, *inputs)
        return maps if (current := self.served_weights) is used else compiled(current, *inputs)

    @property
    def metric(self) -> bool:
        """Whether the output is in metres. It is not if all training depth had an unknown scale."""
        return self.description.metric

    @property
    def required_view(self) -> str | None:
        """The second view that the model cannot predict without."""
        return "next" if registry.second_view(self.module) == "next" else None

    def require_single_image(self) -> None:
        """Refuses the temporal ablation."""
        if self.required_view:
            raise InputError("this model needs the next video frame too, so it can be evaluated but not predict")

    def require_uncertainty(self) -> None:
        """Refuses a model that does not predict its error."""
        if not getattr(self.module, "uncertainty", False):
            raise InputError(
                "this model has no uncertainty; train it on true depth with --config.model.uncertainty=True"
            )

    def focal(self, size: Size, focal_px: float | None, fov_deg: float | None, exif: Focal | None = None) -> Focal:
        """The focal length to use for an image of `size`."""
        share = self.description.focal_px / self.description.framing.width
        return choose_focal(size, focal_px=focal_px, fov_deg=fov_deg, exif=exif, training_focal_per_width=share)

    def network_inputs(
        self, image: np.ndarray, camera: Camera, view: View | None = None
    ) -> tuple[tuple[np.ndarray, Camera, View | None], tuple[slice, slice]]:
        """The module's arguments as a batch of one, and the part of its output that shows the image."""
        place = self.description.framing.for_prediction(image.shape[:2], camera)
        camera = Camera(*np.asarray(place.camera(camera), np.float32))
        # Rounding to uint8 again would move depth by up to 0.5%, away from what `function` and the exports give.
        fed = functools.partial(place.image, rounded=False)
        row = fed(image), camera, view and view._replace(image=fed(view.image))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], row), place.window

    def network_maps(
        self, image: np.ndarray, camera: Camera, view: View | None = None, *, uncertainty: bool = True
    ) -> Maps:
        """Depth over a whole uint8 RGB image at the network's resolution, and any uncertainty, unless declined."""
        inputs, window = self.network_inputs(image, camera, view)
        maps = self._run(network(self.module, uncertainty=uncertainty), *inputs)
        return jax.tree.map(lambda values: np.asarray(values, np.float32)[0][window], maps)

    def predict(
        self,
        image: ImageLike | Sequence[ImageLike],
        focal_px: Any = None,
        *,
        fov_deg: float | None = None,
        uncertainty: bool = False,
    ) -> Any:
        """Depth as camera z, float32 at the image's upright size, in metres if the model is `metric`.

        Args:
          image: a uint8 array `[H, W, 3]`, a Pillow image or a path. A batch `[B, H, W, 3]` gives an array
            `[B, H, W]`, and a list gives a list.
          focal_px: in pixels of the image as supplied; for several images, one value or one each.
          fov_deg: the horizontal field of view, instead. With neither, EXIF decides, else the training camera's.
          uncertainty: return a pair: the depth, and each pixel's expected relative error in the same form.
        """
        self.require_single_image()
        if uncertainty:
            self.require_uncertainty()

        def one(image: Any, focal_px: float | None) -> Maps:
            pixels, exif = decode(image)
            focal = self.focal(pixels.shape[:2], focal_px, fov_deg, exif)
            if self.metric:
                with about(image if isinstance(image, str | os.PathLike) else "the image"):
                    focal.require_certain()
            return self.maps_at_focal(pixels, focal, uncertainty=uncertainty)

        maps: Sequence[Any]
        if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
            batch: Any = image
            focals = _one_each(focal_px, len(batch))
            pairs = list(ordered_map(lambda i: one(batch[i], focals[i]), range(len(batch))))
            maps = [[pair[part] for pair in pairs] for part in range(1 + uncertainty)]
            if not isinstance(image, list | tuple):
                maps = [np.array(part, np.float32).reshape(batch.shape[:3]) for part in maps]
        else:
            maps = one(image, focal_px)
        return tuple(maps) if uncertainty else maps[0]

    def predict_on_device(
        self,
        batch: np.ndarray | jax.Array,
        focal_px: Any = None,
        *,
        fov_deg: float | None = None,
        uncertainty: bool = False,
    ) -> Any:
        """`predict` for a uint8 batch `[B, H, W, 3]`, as one program on the device, resizing included.

        It returns JAX arrays without waiting. Each new shape is compiled, so it suits a stream of one shape.
        """
        self.require_single_image()
        if uncertainty:
            self.require_uncertainty()
        if getattr(batch, "dtype", None) != np.uint8 or batch.shape[3:] != (3,) or not len(batch):
            found = f"{batch.dtype} of {batch.shape}" if hasattr(batch, "dtype") else type(batch).__name__
            raise InputError(f"a batch should be a uint8 array of shape [B, H, W, 3], not {found}")
        size = batch.shape[1], batch.shape[2]
        images.require_size("each image", *size)
        focals = _on_device(*(self.focal(size, f, fov_deg).pixels for f in _one_each(focal_px, len(batch))))
        compiled = framed_network(self.module, self.description.framing, uncertainty=uncertainty)
        # JAX reads a NumPy array after the call has returned, when a stream may have put its next frame there.
        maps = self._run(compiled, batch.copy() if isinstance(batch, np.ndarray) else batch, focals)
        return maps if uncertainty else maps[0]

    def function(self, variables: Any, image: jax.Array, focal_px: ArrayLike) -> jax.Array:
        """`predict` as a pure function, resizing included, for use inside jit, vmap or grad.

        Args:
          variables: `self.variables`, or others of that structure.
          image: `[B, H, W, 3]` or `[H, W, 3]`, with values from 0 to 255, of any type.
          focal_px: one value, or `[B]`.
        """
        self.require_single_image()
        if image.ndim == 3:
            return self.function(variables, image[None], focal_px)[0]
        return apply_framed(self.module, self.description.framing, variables, image, focal_px, uncertainty=False)[0]

    def maps_at_focal(self, pixels: np.ndarray, focal: Focal, *, uncertainty: bool) -> Maps:
        """`predict` for decoded pixels and a settled focal length."""
        size = pixels.shape[:2]
        maps = self.network_maps(pixels, Camera.centred(focal.pixels, *size), uncertainty=uncertainty)
        return jax.tree.map(lambda x: np.require(resize_bilinear(x, size), requirements=("C", "W")), maps)

    def with_iterations(self, count: int) -> "DepthModel":
        """This model with `count` iterations of V2Depth's refiner in all. Fewer are faster, and 0 skips it."""
        if not (isinstance(self.module, V2Depth) and self.module.stages):
            raise InputError("this model has no refiner, so it has no iterations to choose")
        if not (isinstance(count, int | np.integer) and 0 <= count <= _MOST_ITERATIONS):
            raise InputError(f"the number of iterations is {count!r}; it should be from 0 to {_MOST_ITERATIONS}")
        description = dataclasses.replace(self.description, model=self.description.model | {"refinements": int(count)})
        return DepthModel(self.module.clone(refinements=int(count)), self.variables, description)


def assembled(cls: type[nn.Module], description: Description, variables: Any, dtype: Any) -> DepthModel:
    """The model that was stored as `description` and `variables`."""
    return DepthModel(registry.build(cls, description.model, dtype=dtype), jax.device_put(variables), description)


def _require_fit(model: DepthModel) -> None:
    """Traces the module, which finds any array that it lacks or that has another shape."""
    size, with_view = (model.description.framing.height, model.description.framing.width), bool(model.required_view)
    try:
        jax.eval_shape(lambda: apply(model.module, model.variables, *blank_inputs(size, with_view=with_view)))
    except FlaxError as error:
        raise InputError(f"the weights do not fit {type(model.module).__name__}: {error}") from error


def load(
    source: files.PathLike,
    *,
    best: bool = False,
    dtype: str = "auto",
    model_class: type[nn.Module] | str | None = None,
    iterations: int | None = None,
) -> DepthModel:
    """Opens a training run or an exported safetensors file. Nothing stored in it is run as code.

    Args:
      source: the run's directory, or the file.
      best: take the checkpoint with the lowest validation abs_rel, not the latest.
      dtype: "auto" is bfloat16 on accelerators and float32 on CPU.
      model_class: needed only for a model of your own: its class, or "file.py:Class".
      iterations: of V2Depth's refiner in all; by default as in training.
    """
    runtime.enable_compilation_cache()
    description, variables = weights.read(source, best=best)
    name = description.model["name"]
    if model_class is None and name not in registry.BUILT_IN:
        raise InputError(
            f"{source}: holds the model {name!r}, which is not part of depthjax, and loading never imports code "
            "that a file names. If you trust it, name it with --model-class, or model_class in Python."
        )
    cls = model_class if isinstance(model_class, type) else registry.model_class(model_class or name)
    compute_dtype = runtime.compute_dtype(dtype)
    with about(f"{source}, which holds {name}"):
        model = assembled(cls, description, variables, compute_dtype)
        if model_class:
            _require_fit(model)
    given = cls.__name__ if isinstance(model_class, type) else (model_class or name).rpartition(":")[2]
    if given != name.rpartition(":")[2]:
        log.warning(f"{source}: was trained as {name}, and runs as {given}, which must compute the same")
    return model if iterations is None else model.with_iterations(iterations)
