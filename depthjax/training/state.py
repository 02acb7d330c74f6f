"""The training state, its optimiser, and its first value."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import numpy as np
import optax
from flax import serialization, traverse_util
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from depthjax import runtime
from depthjax.errors import InputError
from depthjax.models import registry, uncertainty
from depthjax.models.backbones import backbone_in
from depthjax.models.backbones.pretrained import with_backbone_weights
from depthjax.models.caching import per_module
from depthjax.models.interface import blank_inputs, check_output
from depthjax.ops.devices import final_on_cuda, unfused
from depthjax.storage import weights


@flax.struct.dataclass
class State:
    """With the config, this decides everything that follows: data order and randomness derive from `step`."""

    step: Any  # the number of batches consumed
    variables: dict[str, Any]  # "params", and any other collection, such as "batch_stats"
    optimizer: Any

    def to_trees(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"variables": self.variables, "optimizer": serialization.to_state_dict(self.optimizer)}


def learning_rate(settings: ConfigDict, num_steps: int, step: int) -> float:
    """The rate at `step`, counted from 0. The schedule's landmarks are fractions of the run.

    It is computed on the host, where optax's schedules would wait for the device at every step.
    """
    warmup = round(settings.warmup * num_steps)
    if settings.schedule == "cosine":
        decay = (1 + math.cos(math.pi * max(step - warmup, 0) / max(num_steps - warmup, 1))) / 2
    else:
        decay = settings.decay_factor ** sum(step >= max(round(at * num_steps), 1) for at in settings.decay_at)
    # The first step already has a rate above zero, so that even a run of one step learns.
    return settings.learning_rate * min((step + 1) / (warmup + 1), 1) * decay


def optimizer(settings: ConfigDict) -> optax.GradientTransformation:
    """Adam's direction. The step applies the rate, so that the schedule follows the data even past a skipped step."""
    return optax.chain(optax.identity(), optax.scale_by_adam(settings.b1, settings.b2))  # Checkpoints have Adam second.


def clipped(grads: Any, settings: ConfigDict) -> tuple[Any, jax.Array]:
    """The gradient with a norm of at most `clip_norm`, and its norm before."""
    # On a GPU, one vector takes one sum instead of hundreds. Adam then also finds each gradient in its parameter's
    # layout, without which it could not update in place.
    whole, restore = ravel_pytree(grads) if final_on_cuda() else (grads, lambda tree: tree)
    whole = unfused(whole)
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return restore(clip.update(whole, optax.EmptyState())[0]), optax.tree.norm(whole)


def without_frozen(params: Any, settings: ConfigDict) -> Any:
    """`params` with no gradient into a frozen backbone, so that its backward pass is never computed."""
    if settings.backbone_rate:
        return params
    return traverse_util.path_aware_map(lambda path, x: jax.lax.stop_gradient(x) if backbone_in(path) else x, params)


def descend(params: Any, direction: Any, rate: jax.Array, settings: ConfigDict) -> Any:
    """The parameters after one step against `direction`."""
    scaled = traverse_util.path_aware_map(
        lambda path, x: settings.backbone_rate * x if backbone_in(path) else x, direction
    )
    return optax.tree.add_scale(params, -rate, scaled)


def _is_sown(collection: Any) -> bool:
    """`Module.sow` appends to tuples at each call, which are outputs and not state."""
    values = traverse_util.flatten_dict(collection).values()
    return bool(values) and all(isinstance(value, tuple) for value in values)


@per_module
def _initialiser(module: nn.Module, size: tuple[int, int]) -> Callable[[Any], dict[str, Any]]:
    """A function that makes random variables from a seed. One trace gives both their shapes and their values."""

    @jax.jit
    def initialise(seed: Any) -> dict[str, Any]:
        inputs = blank_inputs(size, with_view=bool(registry.second_view(module)))
        # XLA's own generator compiles several times faster than threefry, once for each of hundreds of arrays.
        key = jax.random.key(seed, impl="unsafe_rbg")
        output, variables = module.init_with_output(key, *inputs)
        check_output(type(module).__name__, output, (1, *size))
        return {name: tree for name, tree in nn.meta.unbox(variables).items() if not _is_sown(tree)}

    return initialise


def _fitted(template: dict[str, Any], stored: dict[str, Any], origin: object) -> dict[str, Any]:
    """`stored`, which must have exactly the arrays of `template`."""
    wanted, found = (
        {k: v.shape for k, v in traverse_util.flatten_dict(t, sep="/").items()} for t in (template, stored)
    )
    if differing := sorted(key for key in wanted | found if wanted.get(key) != found.get(key)):
        key = differing[0]
        raise InputError(
            f"{origin}: holds another architecture: {key} is {found.get(key, 'absent')} there and "
            f"{wanted.get(key, 'absent')} in this model, and {len(differing) - 1} more arrays differ"
        )
    return stored


def _with_head_as_in(template: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Drops the uncertainty's head, or leaves it to be drawn. Depth does not use it, and only some data teaches it."""
    params = {name: tree for name, tree in stored["params"].items() if name != uncertainty.HEAD}
    if head := template["params"].get(uncertainty.HEAD):
        params[uncertainty.HEAD] = stored["params"].get(uncertainty.HEAD, head)
    return stored | {"params": params}


def abstract_state(module: nn.Module, config: ConfigDict) -> State:
    """The state's shapes and types."""
    try:
        variables = jax.eval_shape(_initialiser(module, tuple(config.data.image_size)), np.int32(config.seed))
    except Exception as error:  # None may be a value that the model takes, so only a failure makes it a mistake.
        if unset := [f"--config.model.{name}" for name in registry.unset(module)]:
            raise InputError(f"{config.model.name} fails without {', '.join(unset)}: {error!r}") from error
        raise
    moments = jax.eval_shape(optimizer(config.optimizer).init, variables["params"])
    return State(jax.ShapeDtypeStruct((), np.int32), variables, moments)


def zeros(template: Any) -> Any:
    """Host arrays of zeros."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)


def given_variables(config: ConfigDict, template: State) -> dict[str, Any]:
    """The template's variables, with arrays wherever `init_from` or `backbone_weights` supplies them."""
    if config.init_from:
        stored = _with_head_as_in(template.variables, weights.read(config.init_from)[1])
        return _fitted(template.variables, stored, config.init_from)
    source = config.backbone_weights
    return with_backbone_weights(template.variables, source) if source else template.variables


def first_state(module: nn.Module, config: ConfigDict, template: State) -> State:
    """Step 0, on the host: another model's weights, or random ones with a pretrained backbone."""
    # First, so that a wrong file is found before anything compiles, and jit skips the arrays that it supplies.
    variables = given = given_variables(config, template)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(given)):

        def the_rest(seed: Any) -> Any:
            drawn = _initialiser(module, tuple(config.data.image_size))(seed)
            return jax.tree.map(lambda old, new: new if isinstance(old, jax.ShapeDtypeStruct) else None, given, drawn)

        # Compiling hundreds of random draws takes several times as long for a GPU.
        rest = jax.device_get(jax.jit(the_rest)(jax.device_put(np.int32(config.seed), runtime.host_device())))
        variables = jax.tree.map(lambda old, new: old if new is None else new, given, rest)
    return zeros(template).replace(variables=variables)  # Adam starts from zeros.


def restored_state(step: int, trees: dict[str, Any], template: State, origin: object) -> State:
    """The state that `State.to_trees` saved."""
    moments = serialization.from_state_dict(template.optimizer, trees["optimizer"])
    return State(np.int32(step), _fitted(template.variables, trees["variables"], origin), moments)
