"""The training step, outside the loop."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util
from jax.sharding import AbstractMesh
from numpy.testing import assert_allclose

from depthjax import config
from depthjax.training import state as states
from depthjax.training.cost import plan_for, traced_step
from depthjax.training.placement import placement
from depthjax.training.step import AXIS, Inputs
from tests.helpers import SMALL_NET, assert_trees_close, micro


@functools.cache
def setting(model, devices=4, parallel="pmap", **changes):
    """A batch, the first state, and a function that takes steps from it."""
    plan = plan_for(micro(model, changes), devices)
    first = states.first_state(plan.module(), plan.config, states.abstract_state(plan.module(), plan.config))
    place = placement(parallel, jax.devices()[:devices])
    step = place.map(plan.step(unroll=True))

    def run(*batches):
        state = place.replicate(first)
        for index, batch in enumerate(batches):
            state, outcome = step(state, place.shard(Inputs.of(batch, plan.config, index)))
        return place.fetch(state), place.fetch(outcome)

    batch = next(plan.batches(0))
    # Every device gets another number of valid pixels, and the first gets none.
    uneven = np.arange(96) % 4 < np.arange(len(batch.depth))[:, None, None] % 4
    return batch._replace(depth=batch.depth * uneven), first, run


def mean_gradient(state):
    """Adam's first moment. Unlike the update, which is about its sign, it shows a wrong factor."""
    return state.optimizer[1].mu


@pytest.mark.parametrize(("model", "parallel"), [("V2Depth", "pmap"), ("V2Depth", "jit"), ("PMPNet", "pmap")])
def test_four_devices_give_the_first_update_that_one_gives(model, parallel):
    batch, _, alone = setting(model, 1)
    (one, one_outcome), (four, four_outcome) = alone(batch), setting(model, 4, parallel)[2](batch)
    assert_trees_close(four_outcome.averages, one_outcome.averages, 1e-4)
    assert_trees_close(mean_gradient(four), mean_gradient(one), 1e-6)
    assert_trees_close(four.variables["batch_stats"], one.variables["batch_stats"], 1e-5)
    assert_trees_close(four.variables["params"], one.variables["params"], 1e-3)


@pytest.mark.parametrize("model", ["V2Depth", "PMPNet"])
def test_every_parameter_gets_a_finite_gradient_that_is_not_zero(model):
    batch, _, run = setting(model, 1)
    for path, gradient in traverse_util.flatten_dict(mean_gradient(run(batch, batch, batch)[0])).items():
        assert 0 < np.abs(gradient).max() < np.inf, path


@pytest.mark.parametrize("model", ["V2Depth", "PMPNet"])
def test_a_batch_without_depth_gives_zero_depth_loss_and_finite_gradients(model):
    batch, _, run = setting(model, 1)
    state, outcome = run(batch._replace(depth=batch.depth * 0))
    assert (outcome.averages["depth"].total, outcome.finite) == (0, True)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_a_step_that_is_not_finite_on_one_device_changes_nothing():
    batch, first, run = setting("V2Depth", 4, "pmap")
    state, outcome = run(batch._replace(camera=batch.camera._replace(fx=np.float32([50, 50, np.nan, 50]))))
    assert (state.step, outcome.finite) == (1, False)
    assert_trees_close(state.to_trees(), first.to_trees())


def test_accumulation_is_the_whole_batch_gradient_on_any_number_of_devices():
    plain = {
        "batch_size": 8,
        "augment.flip": False,
        "augment.colour": 0.0,
        "augment.max_zoom": 1.0,
        "optimizer.clip_norm": 0,
    }
    batch, _, whole = setting(SMALL_NET, 1, **plain)
    # Both micro-batches get the same images, so their statistics are the whole batch's, but not the same truth.
    batch = batch._replace(image=batch.image[::2].repeat(2, 0))
    expected, expected_outcome = whole(batch)
    for devices in (1, 4):
        state, outcome = setting(SMALL_NET, devices, accumulate=2, **plain)[2](batch)
        assert_trees_close(mean_gradient(state), mean_gradient(expected), 1e-6)
        assert_trees_close(outcome.averages, expected_outcome.averages, 1e-4)


def rates(name, num_steps, steps):
    return [states.learning_rate(config.load(name).optimizer, num_steps, step) for step in steps]


def test_schedules():
    assert_allclose(rates("v2depth_kitti", 100, (0, 29, 30, 60, 99)), [2e-4, 2e-4, 1e-4, 5e-5, 2.5e-5], rtol=1e-6)
    assert_allclose(rates("pmpnet_kitti", 60, (19, 20, 30, 59)), [1e-3, 5e-4, 2.5e-4, 6.25e-5], rtol=1e-6)
    reference = optax.warmup_cosine_decay_schedule(3e-4 / 51, 3e-4, 50, 1500)
    assert_allclose(rates("default", 1500, range(1501)), reference(np.arange(1501)), atol=1e-10)
    for name in ("default", "v2depth_kitti"):
        assert rates(name, 1, [0]) == pytest.approx([config.load(name).optimizer.learning_rate])


def test_runs_of_any_seed_length_and_schedule_share_a_program():
    program = lambda changes: traced_step(plan_for(micro(changes=changes), 4), AbstractMesh((4,), (AXIS,))).jaxpr
    other = {"seed": 3, "num_steps": 99, "optimizer.learning_rate": 0.1, "optimizer.schedule": "step"}
    assert str(program({})) == str(program(other)) != str(program({"optimizer.b1": 0.5}))


@pytest.mark.parametrize("name", config.names())
def test_every_config_lowers_for_eight_tpus_and_gpus(name):
    changes = {"data.sources": ("synthetic:train=2,size=24x72",), "batch_size": 8, "dtype": "bfloat16"}
    traced = traced_step(plan_for(config.derive(name, changes), 8), AbstractMesh((8,), (AXIS,)))
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "all_reduce" in text
        assert "xbf16>" in text
        assert not re.search(r"[<x]f64>|callback|stablehlo\.(send|recv|outfeed)", text)
