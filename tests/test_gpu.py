"""The paths for a GPU, each against the plain one.

With DEPTHJAX_TEST_GPU=1 they run on the card. Otherwise the CPU stands in for it, and XLA's attention for cuDNN's.
"""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from ml_collections import ConfigDict
from numpy.testing import assert_allclose, assert_array_equal

from depthjax import ops, runtime, tuning
from depthjax.inference import DepthModel, serving
from depthjax.models.backbones.resnet import rectified_pool
from depthjax.models.layers import dense
from depthjax.ops import attention, devices
from depthjax.ops.sampling import sample_shifted
from depthjax.training import state as states
from depthjax.training.cost import plan_for
from depthjax.training.placement import placement
from depthjax.training.step import Inputs
from tests.helpers import SMALL_NET, micro, normal, with_gradients

ON_CARD = bool(os.environ.get("DEPTHJAX_TEST_GPU"))


def by_xla(attend, *arrays, implementation, **options):
    """Refuses what JAX would refuse to give cuDNN."""
    total = lambda *arrays: attend(*arrays, implementation=implementation, **options).sum()
    jax.eval_shape(jax.grad(total), *arrays)
    return attend(*arrays, **options)


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    if ON_CARD:
        monkeypatch.delenv("XLA_FLAGS", raising=False)
    else:
        monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
        monkeypatch.setattr(jax.nn, "dot_product_attention", functools.partial(by_xla, jax.nn.dot_product_attention))
        for module in (devices, tuning):
            monkeypatch.setattr(module, "cuda_capability", lambda: 9.0)
    yield
    serving.network.cache_clear()
    serving.framed_network.cache_clear()


def rounded(*shape, seed=0):
    return normal(*shape, seed=seed).astype(jnp.bfloat16)


def exact(tree):
    return jax.tree.map(np.float32, tree)


def distance(tree, expected):
    """Relative, over all leaves."""
    ours, theirs = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(exact(t))]) for t in (tree, expected))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("padding", ["zeros", "edge"])
def test_gathered_rows_are_the_matrixs_and_their_gradient_never_scatters(padding):
    image, x = rounded(2, 3, 9, 4), 4 + 4 * normal(2, 3, 7, seed=1)
    sample = functools.partial(ops.sample_rows, padding=padding)
    expected = with_gradients(sample, exact(image), x)
    assert_allclose(exact(jax.jit(sample)(image, x)), expected[0], rtol=2**-8, atol=1e-6)
    assert distance(with_gradients(sample, image, x), expected) < 0.01
    assert "gather" in str(jax.make_jaxpr(sample)(image, x))
    assert "scatter" not in str(jax.make_jaxpr(jax.grad(lambda *a: sample(*a).sum(), (0, 1)))(image, x))
    assert distance(sample(image, x[0, 0]), sample(exact(image), x[0, 0])) < 0.01


@pytest.mark.parametrize("shifts", [(5,), (2, 5)])
def test_gathered_shifts_are_the_matrixs_and_their_gradient_never_scatters(shifts):
    features, shifts = rounded(2, 3, 9, 4), 4 * normal(*shifts, seed=1)
    expected = with_gradients(sample_shifted, exact(features), shifts)
    assert_allclose(exact(jax.jit(sample_shifted)(features, shifts)), expected[0], rtol=2**-8, atol=1e-6)
    assert distance(with_gradients(sample_shifted, features, shifts), expected) < 0.01
    assert "gather" in str(jax.make_jaxpr(sample_shifted)(features, shifts))
    assert "scatter" not in str(jax.make_jaxpr(jax.grad(lambda x: sample_shifted(x, shifts).sum()))(features))


def test_a_layer_with_one_output_is_the_product_without_one():
    arrays = {"kernel": rounded(6, 1, seed=1), "bias": rounded(1, seed=2)}, rounded(2, 3, 6)
    layer = lambda params, x: dense(1, jnp.bfloat16).apply({"params": params}, x)
    expected = with_gradients(
        lambda params, x: (x * params["kernel"].T).sum(-1)[..., None] + params["bias"], *exact(arrays)
    )
    assert distance(with_gradients(layer, *arrays), expected) < 0.01
    assert "dot_general" not in str(jax.make_jaxpr(layer)(*arrays))


@pytest.mark.parametrize("final", [False, True])
@pytest.mark.parametrize(("scale", "limit"), [(1, 0), (1, 0.5), (1, 100), (0, 0.5)])
def test_the_gradient_is_clipped_as_optax_clips_it(final, scale, limit):
    grads = {"a": scale * normal(2, 3, 4), "b": {"c": scale * normal(5, seed=1), "d": scale * normal(1, seed=2)}}
    with devices.final_program(final):
        clipped, norm = jax.jit(lambda grads: states.clipped(grads, ConfigDict({"clip_norm": limit})))(grads)
    expected, _ = optax.clip_by_global_norm(limit or np.inf).update(grads, None)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-6), (clipped, norm), (expected, optax.tree.norm(grads)))


@pytest.mark.parametrize("size", [(6, 8), (7, 5), (1, 2)])
def test_the_pool_by_window_is_the_pool_by_pairs(size):
    x = rounded(2, *size, 3)
    assert_array_equal(exact(rectified_pool(x)), rectified_pool(exact(x)))
    assert distance(with_gradients(rectified_pool, x), with_gradients(rectified_pool, exact(x))) < 0.01


def test_convex_upsampling_has_no_reduction_in_a_final_program_alone_and_the_same_result():
    arguments = normal(2, 3, 4), 50 * normal(2, 3, 4, 36, seed=1)
    upsample = jax.jit(ops.convex_upsample, static_argnums=2)
    expected = upsample(*arguments, 2)
    assert "stablehlo.reduce" in upsample.lower(*arguments, 2).as_text()
    with devices.final_program(True):
        assert "stablehlo.reduce" not in upsample.lower(*arguments, 2).as_text()
        assert_allclose(upsample(*arguments, 2), expected, atol=1e-5)


@pytest.mark.parametrize(("queries", "keys", "channels"), [(301, 77, 64), (40, 40, 8), (6, 3, 8), (3, 6, 8)])
def test_cudnns_attention_and_its_gradients_are_the_stored_ones(queries, keys, channels):
    arrays = [rounded(2, 3, count, channels, seed=seed) for seed, count in enumerate((queries, keys, keys))]
    expected = with_gradients(lambda q, k, v: attention.Attention.of(q, k).mix(v), *exact(arrays))
    assert max(map(distance, *map(jax.tree.leaves, (with_gradients(attention._by_cudnn, *arrays), expected)))) < 0.02


@pytest.mark.parametrize(
    ("allowed", "dtype", "channels", "stored"),
    [
        (True, "bfloat16", 8, False),
        (False, "bfloat16", 8, True),
        (True, "float32", 8, True),
        (True, "bfloat16", 4, True),
    ],
)
def test_a_large_batch_goes_to_cudnn_only_if_that_is_allowed_and_possible(
    monkeypatch, allowed, dtype, channels, stored
):
    monkeypatch.setattr(attention, "MOST_STORED", 16 * 16)
    x = jnp.ones((2, 16, channels), dtype)
    with devices.final_program(allowed):
        assert (attention.Attention.of(x, x).weights is not None) == stored
        assert attention.Attention.of(x[:1], x[:1]).weights is not None


@functools.cache
def setting(model, dtype):
    wider = {"model.hidden": 16} if model == "V2Depth" else {}  # So that its attention suits cuDNN.
    plan = plan_for(micro(model, {"dtype": dtype, **wider}), 1)
    return plan, states.first_state(plan.module(), plan.config, states.abstract_state(plan.module(), plan.config))


@pytest.mark.parametrize(("model", "parallel"), [("V2Depth", "pmap"), (SMALL_NET, "jit")], ids=["pmap", "jit"])
def test_tuned_steps_in_bfloat16_are_plain_ones_in_float32_and_compile_once(monkeypatch, caplog, model, parallel):
    monkeypatch.setattr(attention, "MOST_STORED", 0)
    (plan, first), place = setting(model, "float32"), placement(parallel, jax.devices()[:1])
    inputs = place.shard(Inputs.of(next(plan.batches(0)), plan.config))
    expected = place.fetch(place._mapped(plan.step(unroll=True))(place.replicate(first), inputs))
    step = place.map(setting(model, "bfloat16")[0].step(unroll=True))
    state, outcome = step(place.replicate(first), inputs)
    assert distance(place.fetch(outcome).averages["loss"], expected[1].averages["loss"]) < 0.01
    assert distance(place.fetch(state).optimizer[1].mu, expected[0].optimizer[1].mu) < 0.2
    with jax.log_compiles():
        unread, _ = step(state, inputs)  # On CPU, JAX 0.11 does not donate an array that the host has read.
        assert place.fetch(step(unread, inputs)[0]).step == 3
    assert unread.step.is_deleted()
    assert not [text for text in caplog.messages if "Compiling" in text or "default options" in text]


@pytest.mark.parametrize(("name", "gain"), [("V2Depth", 1), ("PMPNet", 2)])
def test_tuned_predictions_are_plain_ones_on_any_thread_and_under_a_transformation(monkeypatch, caplog, name, gain):
    monkeypatch.setattr(attention, "MOST_STORED", 0)
    plan, first = setting(name, "float32")
    # Heads start almost silent.
    loud = jax.tree.map(
        lambda x: normal(*x.shape) * (gain / x[..., 0].size) ** 0.5 if x.ndim > 1 else x, first.variables
    )
    plain, images = DepthModel(plan.module(), loud, plan.description), next(plan.batches(0)).image
    model = dataclasses.replace(plain, module=plain.module.clone(dtype=jnp.bfloat16))
    expected = jax.jit(plain.function)(loud, images, 60.0)
    assert distance(expected[::-1], expected) > 0.05
    assert distance(jax.jit(lambda: model.predict_on_device(images, 60.0))(), expected) < 0.02
    assert distance(model.predict_on_device(images, 60.0), expected) < 0.02
    assert distance(model.predict_on_device(images[::-1], 120.0), 2 * expected[::-1]) < 0.02
    assert distance(model.predict(images, 60.0), expected) < 0.02
    assert "default options" not in caplog.text


@pytest.mark.parametrize("failure", ["compiling", "running"])
def test_options_that_fail_lose_neither_the_result_nor_the_donated_state(monkeypatch, caplog, failure):
    monkeypatch.setattr(tuning, "OPTIONS", tuning.OPTIONS | {"xla_gpu_withdrawn": True})
    step = tuning.tuned(jax.jit(jnp.add, donate_argnums=0), donate_first=True)

    def consume(state, _):
        state.delete()
        raise jax.errors.JaxRuntimeError("INTERNAL: cannot capture")

    if failure == "running":
        step._tuned = consume
    assert_array_equal(step(step(jnp.arange(3.0), np.ones(3)), np.ones(3)), [2, 3, 4])
    assert caplog.text.count("using XLA's default options") == 1


@pytest.mark.parametrize("fails", [False, True])
def test_convolutions_join_a_graph_only_after_they_have_run_outside_one(monkeypatch, caplog, fails):
    calls, jit = [], jax.jit

    def watched(function, compiler_options=None, **options):
        graphed = "CONVOLUTION" in str(compiler_options)

        def call(*arguments):
            calls.append(graphed)
            if graphed and fails:
                raise jax.errors.JaxRuntimeError("UNKNOWN: CUDNN_STATUS_NOT_SUPPORTED")
            return jit(function, compiler_options=compiler_options, **options)(*arguments)

        call.lower = None
        return call

    monkeypatch.setattr(jax, "jit", watched)
    tuning.tuned(jit(jnp.add))(1.0, np.ones(2))
    assert calls == [False]
    stream = tuning.as_one_graph(jit(jnp.add))
    for size in (2, 3):
        calls.clear()
        assert_array_equal([stream(1.0, np.ones(size)) for _ in range(2)], np.full((2, size), 2))
        assert calls == ([False, True, False, False] if fails else [False, True, True])
    assert ("default options" in caplog.text) == fails


def test_the_users_flags_and_several_devices_keep_their_own_options(monkeypatch):
    function = jax.jit(jnp.add)
    assert tuning.tuned(function) is not function
    if not ON_CARD:
        assert not isinstance(placement("pmap").map(jnp.add), tuning._Tuned)
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{name}=" for name in tuning.OPTIONS | tuning.ONE_GRAPH))
    assert tuning.tuned(function) is function is tuning.as_one_graph(function)


def test_the_first_weights_are_drawn_on_the_cpu_or_without_one_on_the_first_device(monkeypatch):
    assert runtime.host_device().platform == "cpu"
    plan, first = setting(SMALL_NET, "float32")
    last = jax.devices()[-1]

    def without_cpu(backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return [last]

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    assert runtime.host_device() == last
    again = states.first_state(plan.module(), plan.config, states.abstract_state(plan.module(), plan.config))
    assert distance(again.variables, first.variables) < 1e-6
