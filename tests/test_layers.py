"""The layers that replace a library's for speed, each against that library's."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from depthjax.models import convolution, layers, thin_convolution
from depthjax.models.backbones.resnet import BatchNorm, rectified_pool
from depthjax.ops import Camera
from depthjax.resizing import resize_features
from tests.helpers import assert_trees_close, normal, with_gradients


@pytest.mark.parametrize(("train", "counted"), [(False, None), (True, None), (True, 2)])
def test_batch_norm_is_flaxs_over_two_devices(train, counted):
    x, params = 3 + 2 * normal(2, 3, 4, 5, 6), {"scale": normal(6, seed=1), "bias": normal(6, seed=2)}
    stats = {"mean": normal(6, seed=3), "var": np.exp(normal(6, seed=4))}
    mask = None if counted is None else (np.arange(3) < counted)[:, None, None, None]

    def run(module, **options):
        def device(params, x):
            return module.apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"], **options)

        return with_gradients(jax.vmap(device, (None, 0), axis_name="devices"), params, x)

    expected = run(nn.BatchNorm(not train, momentum=0.9, axis_name="devices"), mask=mask)
    assert_trees_close(run(BatchNorm(jnp.float32, "devices"), train=train, counted=counted), expected, 1e-4)


def test_batch_norm_starts_as_flaxs_and_takes_bfloat16_statistics_in_float32():
    x, key = (20 + normal(2, 8, 8, 3)).astype(jnp.bfloat16), jax.random.key(0)
    result, variables = BatchNorm(jnp.bfloat16, "devices").init_with_output(key, x, train=True)
    expected, start = nn.BatchNorm(False, dtype=jnp.bfloat16, axis_name="devices").init_with_output(key, x)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), variables, start)
    assert result.dtype == jnp.bfloat16
    assert_allclose(np.float32(result), np.float32(expected), atol=0.02)


@pytest.mark.parametrize("size", [(6, 8), (7, 5), (1, 2)])
def test_the_pool_and_its_gradient_are_flaxs(size):
    x = normal(2, *size, 3) - 0.8  # So that some windows are wholly negative.
    expected = with_gradients(lambda x: nn.max_pool(nn.relu(x), (3, 3), (2, 2), [(1, 1)] * 2), x)
    assert_trees_close(with_gradients(rectified_pool, x), expected, 1e-6)


def test_a_flat_region_passes_each_pooled_gradient_on_once():
    gradient = jax.jit(jax.grad(lambda x: rectified_pool(x).sum()))(np.ones((1, 5, 6, 1), np.float32))
    assert gradient.sum() == 9


@pytest.mark.parametrize("size", [(18, 24), (3, 3), (12, 5), (9, 13), (1, 1)])
def test_resized_features_and_their_gradient_are_jaxs(size):
    x = normal(2, 9, 12, 3)
    ours = functools.partial(resize_features, size=size)
    expected = with_gradients(lambda x: jax.image.resize(x, (2, *size, 3), "bilinear"), x)
    assert_allclose(jax.jit(ours)(x), expected[0], atol=1e-5)
    assert_trees_close(with_gradients(ours, x), expected, 1e-5)
    assert jax.eval_shape(ours, x.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(("platform", "operation"), [("gpu", "gather"), ("tpu", "dot_general")])
def test_resizing_gathers_except_on_a_tpu_and_never_scatters(monkeypatch, platform, operation):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x, resize = normal(1, 4, 4, 2), lambda x: resize_features(x, (8, 8))
    program = str(jax.make_jaxpr(resize)(x))
    assert [name for name in ("gather", "dot_general") if name in program] == [operation]
    assert "scatter" not in str(jax.make_jaxpr(jax.grad(lambda x: resize(x).sum()))(x))


@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [((3, 3), 1, 1), ((3, 3), 1, 4), ((1, 5), 1, 1), ((5, 1), 1, 1), ((1, 1), 2, 1), ((3, 3), 2, 2), ((7, 7), 3, 1)],
)
def test_a_convolutions_gradients_by_products_are_flaxs(monkeypatch, size, stride, dilation):
    monkeypatch.setattr(convolution, "FEWEST_PIXELS", 0)
    x, variables = normal(2, 7, 10, 3), {"params": {"kernel": normal(*size, 3, 4, seed=1), "bias": normal(4)}}
    ours = layers.conv(4, size, jnp.float32, stride=stride, dilation=dilation)
    plain = nn.Conv(4, size, stride, [(k // 2 * dilation,) * 2 for k in size], kernel_dilation=dilation)
    assert_trees_close(with_gradients(ours.apply, variables, x), with_gradients(plain.apply, variables, x), 1e-4)


def test_gradients_by_products_hold_under_vmap_and_a_second_derivative(monkeypatch):
    monkeypatch.setattr(convolution, "FEWEST_PIXELS", 0)

    def curvature(module):
        loss = lambda kernel, x: jnp.sin(jax.vmap(module.apply, (None, 0))({"params": {"kernel": kernel}}, x)).sum()
        point = normal(3, 3, 2, 2), normal(3, 2, 4, 5, 2, seed=1)
        return jax.jit(lambda *point: jax.jvp(jax.grad(loss, (0, 1)), point, point))(*point)

    ours, plain = layers.conv(2, 3, jnp.float32, use_bias=False), nn.Conv(2, (3, 3), use_bias=False)
    assert_trees_close(curvature(ours), curvature(plain), 1e-3)


@pytest.mark.parametrize(
    ("platform", "side", "by_products"), [("cpu", 32, True), ("cpu", 31, False), ("gpu", 32, False)]
)
def test_only_large_maps_on_a_cpu_take_their_gradient_by_products(monkeypatch, platform, side, by_products):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    module, x = layers.conv(2, 3, jnp.float32, use_bias=False), normal(1, side, side, 2)
    gradient = jax.grad(lambda kernel: module.apply({"params": {"kernel": kernel}}, x).sum())
    assert ("dot_general" in str(jax.make_jaxpr(gradient)(normal(3, 3, 2, 2)))) == by_products


@pytest.mark.parametrize(
    ("shape", "stride", "dilation", "size"),
    [
        ((7, 7, 3, 4), 2, 1, (16, 24)),
        ((7, 7, 3, 4), 2, 1, (9, 13)),
        ((7, 7, 3, 4), 3, 1, (2, 1)),
        ((3, 3, 3, 4), 3, 1, (9, 12)),
        ((3, 3, 3, 4), 2, 2, (9, 12)),
        ((1, 1, 3, 4), 1, 1, (5, 6)),
        ((1, 1, 3, 4), 2, 1, (5, 6)),
        ((3, 3, 1, 4), 1, 2, (5, 6)),
        ((1, 5, 1, 1), 2, 1, (5, 6)),
        ((3, 5, 5, 1), 2, 1, (5, 6)),
    ],
)
def test_a_thin_convolution_and_its_gradients_are_flaxs(shape, stride, dilation, size):
    arguments = normal(2, *size, shape[2]), normal(*shape, seed=1)
    padding = [(taps // 2 * dilation,) * 2 for taps in shape[:2]]
    module = nn.Conv(shape[3], shape[:2], stride, padding, kernel_dilation=dilation, use_bias=False)
    expected = with_gradients(lambda x, kernel: module.apply({"params": {"kernel": kernel}}, x), *arguments)
    ours = functools.partial(thin_convolution.convolve, window=convolution.Window(stride, dilation))
    assert_allclose(ours(*arguments), expected[0], atol=1e-4)
    assert_trees_close(with_gradients(ours, *arguments), expected, 1e-4)


@pytest.mark.parametrize(
    ("platform", "dtype", "rewritten"),
    [("gpu", jnp.bfloat16, True), ("gpu", jnp.float32, False), ("tpu", jnp.bfloat16, False)],
)
def test_only_bfloat16_off_a_tpu_takes_the_forms_for_a_gpu(monkeypatch, platform, dtype, rewritten):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    x, module = normal(1, 4, 4, 8).astype(dtype), layers.conv(1, 3, dtype, use_bias=False)
    assert (
        "dot_general" in str(jax.make_jaxpr(module.apply)({"params": {"kernel": normal(3, 3, 8, 1)}}, x))
    ) == rewritten
    assert ("reduce_window" in str(jax.make_jaxpr(lambda x: rectified_pool(x))(x))) == rewritten


def test_inputs_that_would_give_wrong_depth_are_refused():
    with pytest.raises(ValueError, match="uint8, or floats"):
        layers.network_input(jnp.zeros((1, 4, 4, 3), jnp.int32), 4, jnp.float32)
    with pytest.raises(ValueError, match=r"one value or \[B\], not \(2, 1\)"):
        layers.metres_per_canonical(Camera.centred(jnp.ones((2, 1)), 4, 4), 1.0)
