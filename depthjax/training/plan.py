"""Everything about a run that is settled before the first step."""

import dataclasses
import functools
import importlib.metadata
import logging
import platform
from collections.abc import Generator, Sequence
from typing import Any

import flax.linen as nn
import jax
from ml_collections import ConfigDict

import depthjax
from depthjax import runtime
from depthjax.data.batches import Batch, Sampler, TrainingSet, memory_batches
from depthjax.data.splits import HOLD_OUT_RULE
from depthjax.errors import InputError
from depthjax.models import registry
from depthjax.storage import weights
from depthjax.storage.description import Description
from depthjax.training import corpus, hosts
from depthjax.training.step import AXIS, Step, make_step

log = logging.getLogger(__name__)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def environment() -> dict[str, Any]:
    """Library versions and hardware."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "versions": {"python": platform.python_version(), "depthjax": depthjax.__version__, **versions},
        "machine": platform.machine(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "hosts": jax.process_count(),
    }


def _inherited(config: ConfigDict, parts: Sequence[corpus.Part]) -> dict[str, Any]:
    """What the config leaves open and `init_from` settles. The weights' output is in terms of these."""
    if not config.init_from:
        return {}
    origin = weights.read(config.init_from)[0]
    # A relative model's lengths are not metres.
    keys = registry.FROM_DATA if origin.metric or not corpus.is_metric(parts) else ("canonical_focal",)
    earlier, shared = origin.model, [key for key in keys if key in origin.model and key in config.model]
    for key in shared:
        if config.model[key] is not None and registry.frozen(config.model[key]) != registry.frozen(earlier[key]):
            log.warning(
                f"{config.init_from} has model.{key}={earlier[key]}, and this config sets {config.model[key]}, which "
                f"changes its first predictions. To keep its own, give --config.model.{key}=None."
            )
    return {key: registry.frozen(earlier[key]) for key in shared if config.model[key] is None}


def describe(config: ConfigDict, parts: Sequence[corpus.Part]) -> Description:
    """The description of a new run."""
    kept = _inherited(config, parts)
    survey = corpus.Survey.of(parts, config, kept.get("canonical_focal") or config.model.get("canonical_focal"))
    model = survey.model_settings(config.model) | kept
    # A model may be unable to predict outside its range.
    if "depth_range" in kept and (wider := survey.covering(kept["depth_range"])) != kept["depth_range"]:
        log.info(f"model.depth_range is now {wider[0]:.3g} to {wider[1]:.3g}, as the data passes {config.init_from}'s")
        model["depth_range"] = wider
    description = Description(
        config.to_dict(),
        model,
        survey.framing,
        survey.focal_px,
        survey.metric,
        survey.depth_range,
        survey.unsupervised_top,
        corpus.digest(parts),
        environment(),
        hold_out_rule=HOLD_OUT_RULE,
        divisions=corpus.divisions(parts),
    )
    return dataclasses.replace(description, data_means=Plan(config, parts, description).data_means())


@dataclasses.dataclass(frozen=True)
class Plan:
    """A checked config, with its data listed and its model settled."""

    config: ConfigDict
    parts: Sequence[corpus.Part]
    description: Description

    @functools.cached_property
    def _model_class(self) -> type[nn.Module]:
        """Read once, since a user may edit its file while the run starts."""
        return registry.model_class(self.config.model.name)

    def module(self, axis_name: str | None = None) -> nn.Module:
        """The model. Its class comes from the config in hand, never from a stored description."""
        settings = self.description.model | {
            key: self.config.model[key] for key in ("remat",) if key in self.config.model
        }
        dtype = runtime.compute_dtype(self.config.dtype)
        return registry.build(self._model_class, settings, dtype=dtype, axis_name=axis_name)

    @functools.cached_property
    def second_view(self) -> str | None:
        """The second view that the model or the loss asks for."""
        own = registry.second_view(self.module())
        if own == "next" and self.config.loss.photometric:
            raise InputError("loss.photometric needs the right view, and this model takes the next frame instead")
        if own == "next" or not (own or self.config.loss.photometric):
            return own
        # Without any stereo, every right view would be filler that the backbone still has to process.
        # A user's model is promised one regardless.
        stereo = any("right" in frame.views for part in self.parts for frame in part.training)
        return "right" if stereo or self.config.model.name not in registry.BUILT_IN else None

    def data_means(self) -> dict[str, float]:
        """What tells the files that this run reads from others with the same names."""
        return corpus.means(self.parts, self.second_view)

    def step(self, *, unroll: bool) -> Step:
        """One device's step."""
        return make_step(self.module(AXIS), self.config, unroll=unroll)

    def training_set(self) -> TrainingSet:
        """The run's frames at the training size."""
        frames = [(frame, part.truth_type) for part in self.parts for frame in part.training]
        data = TrainingSet(frames, self.description.framing, self.second_view, self.config.data.max_depth)
        if data.second_view == "next" and not any("next" in frame.views for frame, _ in data.frames):
            raise InputError("the model needs each image's next frame, and the data has none; see prepare --views")
        return data

    def sampler(self) -> Sampler:
        """The order of the frames."""
        sizes = [len(part.training) for part in self.parts]
        return Sampler(sizes, self.config.data.weights, self.config.batch_size, self.config.seed)

    def batches(self, start: int) -> Generator[Batch, None, None]:
        """This host's rows of every batch from step `start` on."""
        sampler, rows, data = self.sampler(), hosts.own_rows(self.config.batch_size), self.training_set()
        if self.config.pipeline == "memory":
            return memory_batches(data, lambda step: sampler.indices(step)[rows], start)
        from depthjax.data.row_cache import stored_rows
        from depthjax.data.tf_pipeline import tf_batches

        draws = (self.config.num_steps - start) * (rows.stop - rows.start)
        row = stored_rows(data, [part.dataset for part in self.parts], draws=draws)
        return tf_batches(row, lambda step: sampler.indices(step)[rows], start)
