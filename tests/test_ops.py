import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.spatial.transform import Rotation

from depthjax import ops
from depthjax.ops import attention, sampling
from depthjax.ops.sampling import sample_shifted
from tests.helpers import FIXTURES, assert_trees_close, normal, scene

CAMERA = ops.Camera(20.0, 22.0, 7.2, 2.4)


def test_projection_inverts_unprojection():
    depth = np.exp(normal(2, 5, 6))
    assert_allclose(CAMERA.project(CAMERA.unproject(depth))[1], ops.pixel_grid(5, 6), atol=1e-5)


def test_resizing_keeps_the_image_corners_and_mirroring_swaps_them():
    corner = jnp.array([[[(-0.5 - 7.2) / 20, (-0.5 - 2.4) / 22, 1.0]]])
    assert_allclose(CAMERA.resized(0.3, 2.0).project(corner).ravel(), [-0.5, -0.5], atol=1e-5)
    assert_allclose(CAMERA.cropped(3, 1).project(corner).ravel(), [-3.5, -1.5], atol=1e-5)
    assert_allclose(CAMERA.mirrored(16).project(corner * jnp.array([-1, 1, 1])).ravel(), [15.5, -0.5], atol=1e-5)


@pytest.mark.parametrize("size", [0, 1e-5, 1, 3])
def test_pose_laws(size):
    vector, points, flip = normal(2, 3) * size, normal(2, 4, 5, 3), np.array([-1, 1, 1])
    pose = ops.Pose.from_rotation_vector(vector, normal(2, 3, seed=1))
    assert_allclose(pose.rotation, Rotation.from_rotvec(vector).as_matrix(), atol=1e-5)
    assert_allclose(pose.inverse().apply(pose.apply(points)), points, atol=1e-5)
    assert_allclose(pose.mirrored().apply(points * flip), pose.apply(points) * flip, atol=1e-5)
    check_grads(lambda v: ops.Pose.from_rotation_vector(v, v).rotation, (jnp.array(vector),), 1, ["rev"], 1e-2, 1e-2)


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "grid-constant"), ("edge", "nearest")])
def test_bilinear_sample_matches_scipy_inside_and_outside(padding, mode):
    image, xy = normal(2, 5, 6, 1), normal(2, 7, 9, 2, seed=1) * 4 + 2
    expected = [
        ndimage.map_coordinates(i[..., 0], p.T[::-1], order=1, mode=mode).T for i, p in zip(image, xy, strict=True)
    ]
    assert_allclose(ops.bilinear_sample(image, xy, padding=padding)[..., 0], expected, atol=1e-5)


def test_samplings_derivatives_loop_on_cpu_alone_and_equal_the_plain_ones(monkeypatch):
    image, xy = normal(2, 5, 6, 3), normal(2, 7, 2, seed=1) * 3 + 2

    def derivatives():
        gradient = jax.grad(lambda *a: jnp.sin(ops.bilinear_sample(*a)).sum(), (0, 1))
        return jax.jit(lambda *a: jax.jvp(gradient, a, a))  # The gradient, and a second derivative.

    traced, looped = derivatives().trace(image, xy), derivatives()(image, xy)
    for platform in ("cpu", "cuda", "tpu"):
        assert ("stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()) == (platform == "cpu")
    monkeypatch.setattr(sampling, "_weighted_sum", sampling._sum_at_once)
    assert_trees_close(looped, derivatives()(image, xy), 1e-5)


def test_bfloat16_features_are_sampled_at_float32_positions():
    comb = (jnp.arange(1000) % 2).astype(jnp.bfloat16).reshape(1, 1000, 1)
    assert ops.sample_rows(comb, jnp.array([[900.25]])).item() == 0.25
    assert ops.bilinear_sample(comb, jnp.array([[900.25, 0]])).item() == 0.25


@pytest.mark.parametrize("baseline", [0.5, -0.3])
def test_row_warp_equals_the_general_warp_with_its_gradients(baseline):
    source, depth, cotangent = normal(2, 5, 16, 3), np.exp(normal(2, 5, 16, seed=1)) + 1, normal(2, 5, 16, 3, seed=2)
    general = lambda s, d: ops.warp(s, d, CAMERA, ops.Pose.stereo(baseline))
    rows = lambda s, d: ops.warp_rows(s, CAMERA.fx * baseline / d)
    (a, pull_a, valid_a), (b, pull_b, valid_b) = (jax.vjp(f, source, depth, has_aux=True) for f in (general, rows))
    assert_allclose(a, b, atol=1e-4)
    assert_array_equal(valid_a, valid_b)
    assert 0.3 < valid_a.mean() < 1
    for ours, theirs in zip(pull_a(cotangent), pull_b(cotangent), strict=True):
        assert_allclose(ours, theirs, atol=1e-3)


def test_warp_masks_unknown_depth_and_points_behind_the_source():
    depth = np.array([[0, 1, 9]], np.float32)
    _, valid = ops.warp(
        np.ones((1, 3, 1)), depth, ops.Camera(1.0, 1.0, 2.0, 0.0), ops.Pose(np.eye(3), np.array([0, 0, -2.0]))
    )
    assert valid.tolist() == [[False, False, True]]


@pytest.mark.parametrize("kind", ["right", "next"])
def test_true_depth_and_pose_warp_a_synthetic_view_onto_the_reference(kind):
    example = scene(1, kind, "synthetic:test=2")

    def error(depth):
        warped, valid = ops.warp(example.view.image, depth, example.camera, example.view.pose)
        return np.median(np.abs(warped - example.image).mean(-1)[valid & (example.depth < 15)])

    assert error(example.depth) < 0.6 * min(error(example.depth * 1.5), error(example.depth / 1.5))


def test_a_plane_has_its_lowest_cost_at_its_depth():
    texture, depths = normal(4, 40, 8), np.array([2, 2.5, 3, 10 / 3, 4, 5, 8])
    left, right = texture[:, :32], texture[:, 3:35]  # A disparity of 3 = 20 * 0.5 / (10 / 3).
    costs = [ops.cost_map(left, ops.warp(right, jnp.full((4, 32), d), CAMERA, ops.Pose.stereo(0.5))[0]) for d in depths]
    assert (np.argmin(costs, 0)[:, 5:] == 3).all()


def test_cost_map_values_and_its_gradient_at_a_perfect_match():
    a, b = jnp.array([[[3.0, 0.0]]]), jnp.array([[[0.0, 4.0]]])
    assert ops.cost_map(a, b).item() == 5
    assert ops.cost_map(a, b, per_channel=True).ravel().tolist() == [9, 16]
    assert_array_equal(jax.grad(lambda x: ops.cost_map(x, a).sum())(a), 0)


def test_volume_rendering_matches_the_loop_of_equations_2_and_3():
    density, spacing, values = np.exp(normal(6)), np.exp(normal(6, seed=1)) / 4, normal(6, 3)
    expected, through = 0, 1
    for sigma, delta, value in zip(density, spacing, values, strict=True):
        alpha = 1 - np.exp(-sigma * delta)
        expected, through = expected + through * alpha * value, through * (1 - alpha)
    assert_allclose(ops.volume_render(density, spacing, values)[0], expected, atol=1e-6)
    assert_allclose(
        ops.volume_render(density, spacing, values, opaque_end=True)[0], expected + through * values[-1], atol=1e-6
    )


def test_an_opaque_near_surface_hides_a_far_one():
    render = lambda density: ops.volume_render(density, 1.0, jnp.array([[0.0], [1], [0], [2]]))[0][0]
    assert render(jnp.array([0, 1e9, 0, 1e9])) == 1
    assert render(jnp.array([0, 0, 0, 1e9])) == 2
    assert np.isfinite(jax.grad(render)(jnp.array([0, 1e9, 0, 1e9]))).all()


def test_row_renderer_equals_casting_rays_from_the_other_camera():
    features, density, depths = normal(2, 5, 16, 3), np.exp(normal(2, 5, 16, 4, seed=1)), np.array([2, 3, 7, 30.0])
    baselines = np.array([0.5, -0.4])
    back = ops.Pose.stereo(baselines).inverse()
    xy = jnp.stack([CAMERA.project(back.apply(CAMERA.unproject(jnp.full((2, 5, 16), d)))) for d in depths], -2)
    samples = ops.bilinear_sample(features, xy, padding="edge")
    expected, weights = ops.volume_render(density, 0.3, samples)
    shifts = CAMERA.fx * baselines[:, None] / depths
    assert_allclose(sample_shifted(features, shifts), samples, atol=1e-4)
    assert_allclose(ops.render_rows(features, weights, shifts), expected, atol=1e-4)


@pytest.mark.parametrize("batch", [(1,), (1, 2), (2, 1, 1)])
def test_sampling_keeps_batch_axes_of_one(batch):
    image, xy = normal(*batch, 3, 4, 2), normal(*batch, 1, 5, 2, seed=1) + 1
    expected = [ops.bilinear_sample(image[index], xy[index]) for index in np.ndindex(batch)]
    assert_allclose(ops.bilinear_sample(image, xy), np.reshape(expected, (*batch, 1, 5, 2)), atol=1e-6, strict=True)


def test_convex_upsampling_matches_a_loop():
    values, logits = normal(3, 4), normal(3, 4, 36, seed=1) * 3
    padded, expected = np.pad(values, 1, mode="edge"), np.zeros((6, 8))
    for y, x in np.ndindex(6, 8):
        weights = np.exp(logits[y // 2, x // 2].reshape(3, 3, 2, 2)[:, :, y % 2, x % 2])
        expected[y, x] = (weights * padded[y // 2 :, x // 2 :][:3, :3]).sum() / weights.sum()
    assert_allclose(ops.convex_upsample(values, logits, 2), expected, atol=1e-5)
    assert_allclose(jax.vjp(lambda x: ops.convex_upsample(x, logits, 2), values)[0], expected, atol=1e-5)


def test_convex_upsampling_with_huge_logits_copies_one_neighbour_and_has_finite_gradients():
    values, logits = normal(3, 4), np.full((3, 4, 9, 4), -1e30, np.float32)
    logits[..., 4, :] = 1e30
    upsample = lambda *arguments: ops.convex_upsample(*arguments, 2)
    fine, pull_back = jax.vjp(upsample, jnp.asarray(values), logits.reshape(3, 4, 36))
    assert_allclose(fine, values.repeat(2, 0).repeat(2, 1), rtol=1e-6)
    by_value, by_logit = pull_back(jnp.ones_like(fine))
    assert_allclose(by_value, 4)
    assert_allclose(by_logit, 0, atol=1e-6)


def test_correlation_matches_a_loop_and_clamps_at_the_edge():
    a, b, shifts = normal(2, 7, 3), normal(2, 7, 3, seed=1), [-2, 0, 1, 9]
    expected = np.stack([(a * b[:, np.clip(np.arange(7) - shift, 0, 6)]).mean(-1) for shift in shifts], -1)
    assert_allclose(ops.correlation_volume(a, b, jnp.array(shifts)), expected, atol=1e-6)
    assert_allclose(ops.correlation_volume(a, b, np.int64(2)), expected[..., 1:3], atol=1e-6)
    assert_allclose(ops.correlation_volume(a, b, 2), expected[..., 1:3], atol=1e-6)


@pytest.mark.parametrize("case", range(4))
def test_deform_conv2d_matches_torchvision_with_all_gradients(case):
    with np.load(FIXTURES / "torchvision_deform_conv2d.npz") as file:
        frozen = {name[2:]: file[name] for name in file if name.startswith(f"{case}/")}
    geometry = dict(zip(("stride", "padding", "dilation"), map(tuple, frozen["geometry"].tolist()), strict=True))
    names = [name for name in ("x", "offsets", "kernel", "mask") if name in frozen]
    y, pull = jax.vjp(
        jax.jit(lambda *inputs: ops.deform_conv2d(*inputs, **geometry)), *(frozen[name] for name in names)
    )
    assert_allclose(y, frozen["y"], atol=1e-4)
    for name, gradient in zip(names, pull(frozen["cotangent"]), strict=True):
        assert_allclose(gradient, frozen[f"d_{name}"], atol=1e-4, err_msg=name)


def test_deform_conv2d_without_offsets_is_a_plain_convolution():
    x, kernel = normal(2, 9, 8, 4), normal(3, 3, 4, 5, seed=1)
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, kernel, (2, 2), [(1, 1)] * 2, rhs_dilation=(2, 2), dimension_numbers=layout
    )
    offsets = jnp.zeros((*expected.shape[:3], 36))
    assert_allclose(
        ops.deform_conv2d(x, offsets, kernel, stride=2, padding=np.int64(1), dilation=2), expected, atol=1e-5
    )
    with pytest.raises(ValueError, match="offsets must be"):
        ops.deform_conv2d(x, offsets, kernel)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.bilinear_sample, [(4, 5, 2), (6, 2)]),
        (lambda s, d: ops.warp(s, jnp.exp(d) + 3, CAMERA, ops.Pose.stereo(0.2))[0], [(4, 5, 2), (4, 5)]),
        (lambda s, d: ops.warp_rows(s, d)[0], [(4, 5, 2), (4, 5)]),
        (ops.cost_map, [(4, 5, 2), (4, 5, 2)]),
        (lambda a, b: ops.correlation_volume(a, b, 3), [(4, 5, 2), (4, 5, 2)]),
        (lambda d, v: ops.volume_render(jnp.exp(d), 0.5, v)[0], [(4, 5), (4, 5, 2)]),
        (ops.render_rows, [(4, 5, 2), (4, 5, 3), (3,)]),
        (lambda v, w: ops.convex_upsample(v, w, 2), [(4, 5), (4, 5, 36)]),
        (lambda x, o: ops.deform_conv2d(x, o, normal(3, 3, 2, 3), padding=1), [(4, 5, 2), (4, 5, 18)]),
    ],
)
def test_ops_agree_under_jit_vmap_and_finite_differences(function, shapes):
    arguments = [jnp.array(normal(2, *shape, seed=seed)) for seed, shape in enumerate(shapes)]
    compiled = jax.jit(function)
    assert_allclose(jax.jit(jax.vmap(function))(*arguments), compiled(*arguments), atol=1e-5)
    check_grads(compiled, arguments, 1, ["rev"], atol=3e-2, rtol=3e-2, eps=2e-4)


@pytest.mark.parametrize("most_stored", [121, 120])
def test_attention_and_its_gradients_match_the_definition_stored_or_not(monkeypatch, most_stored):
    monkeypatch.setattr(attention, "MOST_STORED", most_stored)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    arrays = np.random.default_rng(0).normal(size=(3, 2, 3, 11, 5)).astype(np.float32)

    def plain(query, key, values):
        weights = jnp.exp((query[..., None, :] * key[..., None, :, :]).sum(-1) / 5**0.5)
        return (weights[..., None] * values[..., None, :, :]).sum(-2) / weights.sum(-1, keepdims=True)

    def with_gradients(function):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(result)

    def twice(query, key, values):
        shared = attention.Attention.of(query, key)
        return shared.mix(values * shared.mix(values))

    assert (attention.Attention.of(*arrays[:2]).weights is None) == (most_stored == 120)
    expected = with_gradients(lambda query, key, values: plain(query, key, values * plain(query, key, values)))
    assert_allclose(with_gradients(jax.jit(jax.vmap(twice))), expected, atol=1e-5)
    assert_allclose(attention.attention_weights(*arrays[:2]) @ arrays[2], plain(*arrays), atol=1e-5)


def test_in_bfloat16_a_part_that_all_keys_share_does_not_leak_into_the_queries_gradient():
    query, key, values = normal(3, 64, 16)

    def gradient(dtype):
        mixed = lambda q: attention.Attention.of(q, (key + 4).astype(dtype)).mix((values + 4).astype(dtype)).sum()
        return jax.grad(mixed)(jnp.asarray(query, dtype)).astype(np.float32)

    assert np.linalg.norm(gradient(jnp.bfloat16) - gradient(np.float32)) < 0.1 * np.linalg.norm(gradient(np.float32))


@pytest.mark.parametrize("stride", [1, 4])
def test_large_attention_never_holds_a_whole_matrix_even_for_gradients(stride):
    cells = 704 * 2432 // 64

    def twice(query, key, values):
        weights = attention.Attention.of(query, key)
        return weights.mix(weights.mix(values)[:, :: stride**2]).sum()

    spec, pooled = (jax.ShapeDtypeStruct((1, count, 8), np.float32) for count in (cells, cells // stride**2))
    text = jax.jit(jax.grad(twice, (0, 1, 2))).lower(spec, pooled, pooled).as_text()
    largest = max(np.prod(np.int64(shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32", text))
    assert largest <= 512 * pooled.shape[1]


@pytest.mark.parametrize("shift", [0.0, 0.25, 3.5])
def test_positions_stay_exact_when_shifts_are_bfloat16(shift):
    features, weights = normal(1, 320, 2), np.ones((1, 320, 1), np.float32)

    def results(dtype):
        shifts = jnp.full(1, shift, dtype)
        warped = ops.warp_rows(features, jnp.full((1, 320), shift, dtype))
        return warped, ops.render_rows(features, weights, shifts), ops.correlation_volume(features, features, shifts)

    assert_trees_close(results(jnp.bfloat16), results(jnp.float32))


def test_one_depth_map_warps_each_source_of_a_batch_as_large_as_its_height():
    sources, depth, pose = normal(4, 4, 6, 2), 3 + np.abs(normal(4, 6)), ops.Pose.stereo(0.2)
    expected = zip(*(ops.warp(source, depth, CAMERA, pose) for source in sources), strict=True)
    assert_trees_close(ops.warp(sources, depth, CAMERA, pose), tuple(map(np.stack, expected)))


@pytest.mark.parametrize("unknown", [np.nan, np.inf])
def test_depth_that_is_not_finite_warps_as_zero_does_with_its_gradients(unknown):
    total = lambda depth, pose: ops.warp(normal(4, 6, 2), depth, CAMERA, pose)[0].sum()
    result = lambda value: jax.value_and_grad(total, (0, 1))(
        jnp.full((4, 6), 4.0).at[1, 3].set(value), ops.Pose.stereo(0.1)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result(unknown)))
    assert_trees_close(result(unknown), result(0.0))


def test_integers_are_composited_and_correlated_as_floats_are():
    values = np.arange(200, 224, dtype=np.uint8).reshape(2, 4, 3)
    assert_allclose(*(ops.volume_render(jnp.ones((2, 4)), 1.0, x)[0] for x in (values, values * 1.0)), rtol=1e-6)
    found = ops.correlation_volume(values, values, np.arange(3, dtype=np.uint8))
    assert_allclose(found, ops.correlation_volume(values * 1.0, values * 1.0, 3), rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float64])
def test_a_rotation_is_computed_in_float32(dtype):
    vector = np.array([0.1, 0.5, 0.2], dtype)
    expected = Rotation.from_rotvec(np.float32(vector)).as_matrix()
    assert_allclose(ops.Pose.from_rotation_vector(vector, vector).rotation, expected, atol=1e-6)


def test_bfloat16_depth_and_points_get_float32s_gradient_rounded_once():
    camera, pose = ops.Camera.centred(700.0, 2, 2432), ops.Pose.stereo(0.1)
    source, depth = normal(2, 2432, 2), 5 + 20 * np.abs(normal(2, 2432, seed=1))
    for function, x in ((lambda d: ops.warp(source, d, camera, pose)[0], depth), (camera.project, 9 + normal(2, 9, 3))):
        gradient, x = jax.grad(lambda x, f=function: f(x).sum()), jnp.asarray(x, jnp.bfloat16)
        assert_allclose(np.float32(gradient(x)), gradient(x.astype(np.float32)), rtol=2**-8)
