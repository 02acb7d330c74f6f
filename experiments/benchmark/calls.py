"""`model.predict`, from an array on the host to an array on the host, for a network that takes 320x960."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax

from depthjax.models import DepthOutput
from depthjax.resizing import resize_image
from experiments.benchmark import inputs, programs
from experiments.benchmark.cases import NO_NETWORK, SIZES, Case, Limits
from experiments.benchmark.timing import Ready, process_peak_mib, timed


class _NoNetwork(nn.Module):
    """Leaves the resizing and the transfers, which no faster device shortens."""

    def __call__(self, image: jax.Array, *_: Any) -> DepthOutput:
        return DepthOutput(image[..., 0])


def prepare(case: Case, limits: Limits, source: str | None) -> Ready:
    """The time of one call."""
    model = programs.random_model(programs.plan_of("v2depth_fast", SIZES[1], 1))
    if case.subject == NO_NETWORK:
        model = dataclasses.replace(model, module=_NoNetwork(), variables={})
    image = resize_image(inputs.stereo_dataset(source).split("train").frames[0].image.load(), case.size)
    call = functools.partial(model.predict, image)
    return Ready({}, lambda: timed(call, limits.seconds, limits.calls) | {"peak_mib": process_peak_mib()})
