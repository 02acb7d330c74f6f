"""Mistakes in a config, found before anything is read or compiled."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

import depthjax
from depthjax import config as configs
from depthjax.errors import InputError, require_choice
from depthjax.evaluation import PROTOCOLS
from depthjax.losses import DEPTH_LOSSES
from depthjax.models import registry
from depthjax.training import hosts
from depthjax.training.corpus import NO_TRUTH

_CHOICES = {
    "parallel": ("pmap", "jit"),
    "pipeline": ("tfds", "memory"),
    "dtype": ("auto", "bfloat16", "float32"),
    "loss.depth": DEPTH_LOSSES,
    "optimizer.schedule": ("cosine", "step"),
    "validation.protocol": PROTOCOLS,
}


def _numbers(value: Any, kind: Any = int | float) -> bool:
    return isinstance(value, tuple) and all(isinstance(v, kind) and 0 < v < math.inf for v in value)


_RULES: dict[str, tuple[Callable[[Any], bool], tuple[str, ...]]] = {
    "above zero": (
        lambda value: _numbers((value,)),
        (
            *("num_steps", "batch_size", "accumulate", "log_every", "checkpoint_every", "keep_checkpoints"),
            *("max_skipped_steps", "validation.every", "validation.max_frames", "optimizer.learning_rate"),
            *("optimizer.decay_factor", "model.canonical_focal", "model.virtual_baseline"),
            *(
                f"model.{name}"
                for name in (
                    "encoder_width",
                    "features",
                    "hidden",
                    "ray_samples",
                    "iterations",
                    "shifts",
                    "attention_stride",
                )
            ),
        ),
    ),
    "zero or more": (
        lambda value: value >= 0,
        (
            *("optimizer.clip_norm", "optimizer.backbone_rate", "data.pixel_aspect", "data.max_depth"),
            *("loss.gamma", "loss.gradient", "loss.photometric"),
        ),
    ),
    "at least 0 and below 1": (
        lambda value: 0 <= value < 1,
        ("optimizer.warmup", "optimizer.b1", "optimizer.b2", "augment.colour"),
    ),
    "from 0 to 2**31 - 1": (lambda value: 0 <= value < 2**31, ("seed",)),
    "at least 1": (lambda value: value >= 1, ("augment.max_zoom",)),
    "numbers above zero": (_numbers, ("data.weights",)),
    "fractions of the run": (lambda value: _numbers(value) and max(value, default=0) <= 1, ("optimizer.decay_at",)),
    "(height, width)": (lambda value: _numbers(value, int) and len(value) == 2, ("data.image_size",)),
    "(near, far)": (lambda value: _numbers(value) and len(value) == 2 and value[0] < value[1], ("model.depth_range",)),
}

_PLACES = ("data.sources", "data.split_dir", "backbone_weights", "init_from")
# These change how a run is carried out or watched, and not what it has learned so far.
_MAY_CHANGE = (
    *("num_steps", "log_every", "checkpoint_every", "keep_checkpoints", "max_skipped_steps", "tensorboard"),
    *("parallel", "pipeline", "dtype", "accumulate", "model.remat", "validation.every"),
    *_PLACES,
)


def check_config(config: ConfigDict, device_count: int) -> None:
    """Raises for the first setting that cannot work."""
    values, defaults = configs.flatten(config), configs.flatten(configs.load("default"))
    for key in sorted(values.keys() ^ defaults.keys()):
        if not key.startswith("model."):
            configs.require_key(key, defaults)
            raise InputError(f"the config lacks {key}; derive it from another with depthjax.config.derive")
    for key, choices in _CHOICES.items():
        require_choice(key, values[key], choices)
    built_in, measured = config.model.name in registry.BUILT_IN, [f"model.{name}" for name in registry.FROM_DATA]
    for key, value in values.items():
        # The other fields of a user's model mean what the user likes.
        ours = built_in or key in measured or not key.startswith("model.")
        if not registry.is_plain(value) or (value is None and ours and key not in measured):
            raise InputError(f"{key} is {value!r}; it should be text, a finite number, or a tuple of those")
        for wanted, (holds, keys) in _RULES.items():
            if ours and key in keys and value is not None and not holds(value):
                raise InputError(f"{key} is {value!r}; it should be {wanted}")
    if config.batch_size % (device_count * config.accumulate):
        raise InputError(
            f"batch_size {config.batch_size} does not divide among {device_count} devices and {config.accumulate} "
            f"micro-batches (accumulate); make it a multiple of {device_count * config.accumulate}"
        )
    if config.data.split.partition(":")[0] in ("test", "all", "validation", "val"):
        raise InputError(f"data.split is {config.data.split!r}, and training never uses held-out frames")
    if config.data.truth_type == NO_TRUTH and not config.loss.photometric:
        raise InputError(
            f"data.truth_type is {NO_TRUTH}, which leaves nothing to learn from; set loss.photometric to 1"
        )
    if not config.data.sources:
        raise InputError("there is no data to train on; give --data DATASET:SOURCE")
    if config.data.weights and len(config.data.weights) != len(config.data.sources):
        raise InputError(f"data.weights has {len(config.data.weights)} values for {len(config.data.sources)} sources")


def _compared(config: Mapping[str, Any] | ConfigDict) -> dict[str, Any]:
    values = configs.flatten(config)
    return values | {"model.name": registry.without_directory(values["model.name"])}


def _differences(one: Mapping[str, Any], other: Mapping[str, Any], keys: Iterable[str], wording: str) -> str:
    """A line for each of `keys` whose values differ. `wording` places the two."""
    pairs = {key: (one.get(key), other.get(key)) for key in keys}
    return "".join(f"\n  {key}: {wording.format(a, b)}" for key, (a, b) in pairs.items() if a != b)


def check_same_run(stored: Mapping[str, Any], config: ConfigDict, workdir: object) -> None:
    """Refuses to continue a run under other settings, and shows the difference."""
    # A setting that is newer than the run had its default there.
    defaults = configs.derive("default", {"model": config.model.name})
    old, new = configs.flatten(defaults) | _compared(stored), _compared(config)
    fixed = [key for key in old if key in new and key not in _MAY_CHANGE]
    if lines := _differences(old, new, fixed, "{!r} in the run, {!r} now"):
        raise InputError(
            f"{workdir}: holds a run with other settings.{lines}\n"
            "Use the run's settings, or a new --workdir; --config.init_from starts one from these weights."
        )


def check_on_all_hosts(config: ConfigDict) -> None:
    """Checks each host's config, and that they differ only in where files are."""
    hosts.require_equal_devices()
    hosts.together(lambda: check_config(config, jax.device_count()))
    own = {key: value for key, value in _compared(config).items() if key not in _PLACES}
    first, *others = hosts.gather(own | {"depthjax's version": depthjax.__version__})
    for index, other in enumerate(others, 1):
        if lines := _differences(first, other, first | other, "{!r} and {!r}"):
            raise InputError(f"hosts 0 and {index} have other settings; run the same command on each.{lines}")
