"""One training step, as one device sees it. `placement` maps it over the devices, with pmap or with jit.

Each device differentiates its own share of the global loss: its sum over the count of all devices. The global
gradient is then the sum of theirs, however unevenly valid pixels are spread.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu import metrics
from ml_collections import ConfigDict

from depthjax.data.augment import augment
from depthjax.data.batches import Batch
from depthjax.losses import is_measured
from depthjax.models import registry
from depthjax.models.interface import SAMPLING_RNG
from depthjax.ops.devices import final_program
from depthjax.training import state as states
from depthjax.training.objective import recipe_terms

AXIS = "devices"
_LOGGED = (
    "step",
    "loss",
    "depth",
    "gradient",
    "photometric",
    "uncertainty",
    "gradient_norm",
    "learning_rate",
    "images_per_second",
)


class Inputs(NamedTuple):
    """What the host sends. Every leaf has a leading batch axis."""

    batch: Batch
    row: Any  # each row's place in the global batch, which seeds its augmentation on any number of devices
    # Inputs and not constants, so that runs of any seed, length and schedule share a compiled program.
    seed: Any
    rate: Any
    stop: Any  # whether the row's host has been asked to stop

    @classmethod
    def of(cls, batch: Batch, config: ConfigDict, step: int = 0, *, first_row: int = 0) -> "Inputs":
        """The inputs for one host's rows at `step`, counted from 0."""
        count, rate = len(batch.image), states.learning_rate(config.optimizer, config.num_steps, step)
        rows = np.arange(first_row, first_row + count, dtype=np.int32)
        seeds, rates = np.full(count, config.seed, np.int32), np.full(count, rate, np.float32)
        return cls(batch, rows, seeds, rates, np.zeros(count, bool))


class Outcome(NamedTuple):
    """What the host reads back. It is the same on every device."""

    averages: dict[str, metrics.Average]
    finite: jax.Array  # if not, the step changed nothing but the step count
    stop: jax.Array  # whether any host has been asked to stop


Step = Callable[[states.State, Inputs], tuple[states.State, Outcome]]


def _all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))


def make_step(module: nn.Module, config: ConfigDict, *, unroll: bool) -> Step:
    """The step for a module whose batch statistics use `AXIS`. `unroll` applies to gradient accumulation."""
    optimizer = states.optimizer(config.optimizer)
    parts = config.accumulate

    def share_of_loss(params: Any, others: Any, batch: Batch, key: jax.Array, measured: jax.Array) -> tuple[Any, Any]:
        output: Any
        output, others = module.apply(
            {"params": states.without_frozen(params, config.optimizer), **others},
            batch.image,
            batch.camera,
            batch.view if registry.second_view(module) else None,
            train=True,
            rngs=dict(
                zip((SAMPLING_RNG, "dropout"), (key, jax.random.fold_in(key, jax.lax.axis_index(AXIS))), strict=True)
            ),
            mutable=list(others),
        )
        terms = recipe_terms(output, batch, config.loss)
        depth = terms.pop("depth")
        loss = depth.total / jnp.maximum(measured, 1)
        for term in (*terms.values(), *output.losses.values()):
            if term.weight:
                loss += term.weight * term.total / jnp.maximum(jax.lax.psum(term.count, AXIS), 1) / parts
        own = {f"model/{name}" if name in _LOGGED else name: term for name, term in output.losses.items()}
        sums = {name: (term.total, term.count) for name, term in {"depth": depth, **terms, **own}.items()}
        return loss, (dict(others), sums | {"loss": (loss, jnp.float32(1 / parts / jax.lax.axis_size(AXIS)))})

    def gradients(variables: dict[str, Any], batch: Batch, key: jax.Array) -> tuple[Any, Any, Any]:
        params, others = variables["params"], {name: tree for name, tree in variables.items() if name != "params"}
        measured = jax.lax.psum(jnp.sum(is_measured(batch.depth), dtype=jnp.float32), AXIS)
        gradient = jax.grad(share_of_loss, has_aux=True)
        if parts == 1:
            grads, (others, sums) = gradient(params, others, batch, key, measured)
            return grads, others, sums

        def accumulate(carry: tuple[Any, Any], micro: Batch) -> tuple[tuple[Any, Any], Any]:
            grads, (others, sums) = gradient(params, carry[1], micro, key, measured)
            return (optax.tree.add(carry[0], grads), others), sums

        # Micro-batch j takes rows j, j + parts, ..., which are the same rows on any number of devices.
        micros = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        (grads, others), sums = jax.lax.scan(accumulate, (optax.tree.zeros_like(params), others), micros, unroll=unroll)
        return grads, others, jax.tree.map(jnp.sum, sums)

    def step(state: states.State, inputs: Inputs) -> tuple[states.State, Outcome]:
        augment_key, model_key = jax.random.split(jax.random.fold_in(jax.random.key(inputs.seed[0]), state.step))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(augment_key, inputs.row)
        batch = augment(keys, inputs.batch, **config.augment)
        with final_program(True):
            grads, others, sums = gradients(state.variables, batch, model_key)
            grads, sums, stops = jax.lax.psum((grads, sums, inputs.stop.sum()), AXIS)
            grads, norm = states.clipped(grads, config.optimizer)

        params, rate = state.variables["params"], inputs.rate[0]
        direction, moments = optimizer.update(grads, state.optimizer, params)
        updated = {"params": states.descend(params, direction, rate, config.optimizer), **others}, moments
        # A finite norm means that every squared gradient is finite, and so are Adam's moments.
        finite = _all_finite((sums["loss"], norm, others))
        variables, moments = optax.tree.where(finite, updated, (state.variables, state.optimizer))

        sums |= {"gradient_norm": (norm, jnp.float32(1)), "learning_rate": (rate, jnp.float32(1))}
        averages = {name: metrics.Average(total=total, count=count) for name, (total, count) in sums.items()}
        return states.State(state.step + 1, variables, moments), Outcome(averages, finite, stops > 0)

    return step
