"""Published weights for the backbones, from a safetensors file with timm's, torchvision's or transformers' names."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from depthjax.errors import InputError
from depthjax.models.backbones import BACKBONES, backbone_in

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def read_weights(source: str) -> dict[str, np.ndarray]:
    """Reads a local `.safetensors` file, or `model.safetensors` of a Hugging Face repository."""
    local = Path(source).expanduser()
    path = local if local.exists() or local.suffix == ".safetensors" else _download(source)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: cannot read these weights as safetensors: {error}") from error


def _download(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"cannot download {repository} from the Hugging Face hub ({error}). Set --config.backbone_weights to a "
            "local .safetensors file, or to '' to train from scratch."
        ) from error


def with_backbone_weights(variables: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns `variables` with every backbone in them set from `source`."""
    flat = traverse_util.flatten_dict(variables)
    paths = {path: kind for path in flat if (kind := backbone_in(path))}
    if not paths:
        raise InputError(f"backbone_weights is {source!r}, but the model has no ResNet18 or DINOv2; set it to ''")
    weights = read_weights(source)
    for path, kind in paths.items():
        *modules, leaf = path[path.index(kind) + 1 :]
        published = BACKBONES[kind].published_name
        name = f"{published(modules)}.{_LEAVES[leaf]}" if leaf in _LEAVES else published([*modules, leaf])
        if name not in weights:
            raise InputError(f"{source}: has no tensor {name}, so it does not fit this model's {kind}")
        value = weights[name]
        if leaf == "kernel" and value.ndim > 1:
            value = np.moveaxis(value, (0, 1), (-1, -2))  # OIHW to HWIO, and OI to IO
        if value.shape != flat[path].shape:
            raise InputError(f"{source}: {name} has shape {value.shape}, but the model needs {flat[path].shape}")
        flat[path] = value.astype(np.float32)
    return traverse_util.unflatten_dict(flat)
