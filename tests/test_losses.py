import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from depthjax import losses

TRUTH = jnp.array([[[2.0, 0.0, 4.0]]])
METRIC = jnp.array([True])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("l1", 0.85 * 6 + 1), ("log_l1", 0.85 * 2 * np.log(2) + np.log(1.5)), ("abs_rel", 0.85 * 2 + 0.5)],
)
def test_staged_loss_discounts_earlier_stages_and_counts_only_measured_pixels(kind, expected):
    stages = jnp.array([[[4.0, 9.0, 8.0]]]), jnp.array([[[3.0, 9.0, 4.0]]])
    term = losses.staged_depth_loss(stages, TRUTH, METRIC, kind=kind, gamma=0.85)
    assert (term.total, term.count) == (pytest.approx(expected), 2)


def test_the_relative_loss_limits_the_pull_of_truth_that_is_far_too_near():
    loss = lambda log_depth: losses.depth_error(jnp.exp(log_depth), jnp.ones((1, 1, 4)), METRIC, "abs_rel").sum()
    assert_allclose(jax.grad(loss)(jnp.log(jnp.array([[[0.5, 2, 9, 1e4]]]))).ravel(), [-0.5, 2, 8, 8], rtol=1e-5)


@pytest.mark.parametrize("kind", losses.DEPTH_LOSSES)
def test_truth_of_unknown_scale_gives_the_same_loss_at_any_scale(kind):
    errors = [losses.depth_error(jnp.array([[[1.0, 7, 8]]]), TRUTH * s, ~METRIC, kind) for s in (1, 50)]
    assert_allclose(errors, np.broadcast_to([np.log(2), 0, np.log(2)], (2, 1, 1, 3)), atol=1e-6)


def test_contrastive_loss_matches_a_loop():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 1, 2, 5, 4))
    valid, shifted = rng.random((2, 1, 2, 5)) < 0.7
    simulated, real, reference = features[:, 0] / np.linalg.norm(features[:, 0], axis=-1, keepdims=True)
    expected = np.zeros((2, 5))
    for y, x in zip(*np.nonzero(valid[0]), strict=True):
        for anchor, others in ((simulated, real), (real, simulated)):
            candidates = [*others[y, valid[0, y]], *([reference[y, x]] if shifted[0, y, x] else [])]
            expected[y, x] += (
                logsumexp(np.dot(candidates, anchor[y, x]) / 0.1) - anchor[y, x] @ others[y, x] / 0.1
            ) / 2
    assert_allclose(
        losses.contrastive_error(*features, valid=valid, shifted=shifted, temperature=0.1)[0], expected, atol=1e-4
    )


def test_contrastive_loss_of_nothing_is_zero_with_finite_gradients():
    none = jnp.zeros((1, 2, 3), bool)
    loss = lambda f: losses.contrastive_error(f, f, f, valid=none, shifted=none, temperature=0.1).sum()
    value, gradient = jax.value_and_grad(loss)(jnp.zeros((1, 2, 3, 4)))
    assert value == 0
    assert_array_equal(gradient, 0)


def test_mse_moves_the_simulation_and_not_its_target():
    gradients = jax.grad(lambda a, b: losses.feature_squared_error(a, b).sum(), (0, 1))(jnp.ones(2), jnp.zeros(2))
    assert_array_equal(gradients, [[1, 1], [0, 0]])


def test_triangular_constraint():
    v1, v2, line = jnp.array([[1.0, 0], [0, 1], [2, 5]])
    assert losses.triangular_error(v1, v2, line, jnp.array([2.0, 3.0])).tolist() == [0, 2]


def test_a_mask_counts_each_pixel_once_whatever_its_values():
    term = losses.masked_mean(jnp.full(4, 3.0), np.array([255, 255, 0, 0], np.uint8))
    assert (term.total, term.count) == (6, 2)


@pytest.mark.parametrize("kind", losses.DEPTH_LOSSES)
@pytest.mark.parametrize("metric", [True, False])
def test_infinite_truth_is_no_measurement(kind, metric):
    def loss(depth, truth):
        staged = losses.staged_depth_loss([depth], truth, jnp.array([metric]), kind=kind, gamma=1)
        return staged.total / staged.count + losses.gradient_loss(depth, truth, weight=1).total

    depth = jnp.array([[[3.0, 9.0, 5.0]]])
    found, expected = (jax.value_and_grad(loss)(depth, TRUTH.at[0, 0, 1].set(sky)) for sky in (jnp.inf, 0))
    jax.tree.map(assert_array_equal, found, expected)


def test_a_channel_axis_is_refused_and_not_broadcast():
    with pytest.raises(ValueError, match=r"\[B, H, W\], not \(2, 1, 3, 3\)"):
        losses.depth_error(jnp.ones((2, 1, 3, 3)), jnp.ones((2, 3, 3)), jnp.ones(2, bool), "l1")
