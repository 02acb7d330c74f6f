"""Exporting the very function that predicts, with a check that the file computes the same."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from depthjax import files, images, runtime
from depthjax.data import open_dataset
from depthjax.errors import InputError, require_choice
from depthjax.inference.model import DepthModel, assembled
from depthjax.inference.serving import apply
from depthjax.ops import Camera
from depthjax.resizing import Size, resize_image
from depthjax.storage import weights
from depthjax.views import IDENTITY, View

TOLERANCE = 1e-3  # The largest relative difference at any pixel.
Run = Callable[[np.ndarray, np.ndarray], Any]  # (uint8 images [B, H, W, 3], float32 focal_px [B]) -> depth [B, H, W]


def _runner(model: DepthModel) -> Run:
    """`model.function`. For a model that needs the next frame, the batch's other image stands in."""

    def with_next(variables: Any, image: jax.Array, focal_px: jax.Array) -> jax.Array:
        camera = jax.vmap(lambda focal: Camera.centred(focal, *image.shape[1:3]))(focal_px)
        view = jax.vmap(lambda other: View(other, IDENTITY, posed=False))(image[::-1])
        return apply(model.module, variables, image, camera, view).depth

    return functools.partial(jax.jit(with_next if model.required_view else model.function), model.variables)


def _safetensors(model: DepthModel, size: Size) -> tuple[bytes, Run]:
    content = weights.to_safetensors(model.description, jax.device_get(model.variables))
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "model.safetensors").write_bytes(content)
        loaded = assembled(type(model.module), *weights.read(path), runtime.compute_dtype("float32"))
    return content, _runner(loaded)


def _closed(model: DepthModel) -> Callable[[jax.Array, jax.Array], jax.Array]:
    variables = jax.device_get(model.variables)
    return lambda image, focal_px: model.function(variables, image, focal_px)


def _stablehlo(model: DepthModel, size: Size) -> tuple[bytes, Run]:
    (batch,) = jax.export.symbolic_shape("batch")
    specs = jax.ShapeDtypeStruct((batch, *size, 3), np.uint8), jax.ShapeDtypeStruct((batch,), np.float32)
    content = jax.export.export(jax.jit(_closed(model)), platforms=("cpu", "cuda", "tpu"))(*specs).serialize()
    return bytes(content), jax.export.deserialize(content).call


def _onnx(model: DepthModel, size: Size) -> tuple[bytes, Run]:
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"ONNX export needs the onnx extra ({error}). It holds back JAX and Orbax, so give it an environment of "
            "its own, and convert an exported safetensors file there."
        ) from error
    specs = [jax.ShapeDtypeStruct(("batch", *size, 3), np.uint8), jax.ShapeDtypeStruct(("batch",), np.float32)]
    # jax2onnx replaces jax.numpy's and Flax's functions while it traces, and several of its versions are wrong here.
    # Tracing one image first hands it nothing but primitives.
    traced = jax.make_jaxpr(_closed(model))(np.zeros((*size, 3), np.uint8), np.float32(1))
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    batched = jax.vmap(lambda image, focal_px: jax.core.eval_jaxpr(needed, traced.consts, image, focal_px)[0])
    try:
        graph = jax2onnx.to_onnx(batched, specs, input_names=["image", "focal_px"], output_names=["depth"])
    except Exception as error:  # A user's own model can hold anything.
        raise InputError(f"jax2onnx cannot convert this model: {error!r}") from error
    units = "metres" if model.metric else "relative"
    graph.metadata_props.add(key="depthjax", value=json.dumps({"format_version": 1, "units": units}))
    content = graph.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would list every constant that it folds away.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda image, focal_px: session.run(None, {"image": image, "focal_px": focal_px})[0]


_EXPORTERS = {"safetensors": _safetensors, "stablehlo": _stablehlo, "onnx": _onnx}


def natural_size(model: DepthModel) -> Size:
    """The smallest image with square pixels that fills the network's input."""
    framing = model.description.framing
    stretch = framing.pixel_aspect
    return round(framing.height / min(stretch, 1)), round(framing.width * max(stretch, 1))


def export(model: DepthModel, kind: str, out: files.PathLike, *, size: Size | None = None) -> float:
    """Writes `model` as "safetensors", "stablehlo" or "onnx", and returns its largest relative difference.

    The last two take uint8 images `[B, *size, 3]` and their focal lengths `[B]`, and give depth `[B, *size]`. All
    are float32, whatever the model computes in. Nothing is written unless the export agrees with it to `TOLERANCE`.
    """
    require_choice("the format", kind, _EXPORTERS)
    if kind != "safetensors":
        model.require_single_image()
    if "dtype" in {field.name for field in dataclasses.fields(model.module)}:
        model = dataclasses.replace(model, module=model.module.clone(dtype=runtime.compute_dtype("float32")))
    size = size or natural_size(model)
    images.require_size("the export's input", *size)
    scenes = open_dataset("synthetic:train=2").split("train").frames
    pixels = np.stack([resize_image(frame.image.load(), size) for frame in scenes])
    focal_px = model.focal(size, None, None).pixels * np.array([1.0, 1.3], np.float32)
    with jax.default_matmul_precision("float32"):  # A GPU would otherwise round float32 products to ten bits.
        expected = np.asarray(_runner(model)(pixels, focal_px))
        content, run = _EXPORTERS[kind](model, size)
        difference = float(np.max(np.abs(np.asarray(run(pixels, focal_px)) / expected - 1)))
    if not difference <= TOLERANCE:
        raise InputError(
            f"{out}: not written, as it differs from the model by {difference:.2g}; the limit is {TOLERANCE}"
        )
    files.write_whole(out, content)
    return difference
