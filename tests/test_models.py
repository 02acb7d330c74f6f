import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util
from numpy.testing import assert_allclose, assert_array_equal

from depthjax import InputError, ops
from depthjax.models import DINOv2, PMPNet, ResNet18, V2Depth, View
from depthjax.models.ablations import ABLATIONS
from depthjax.models.backbones.pretrained import with_backbone_weights
from depthjax.models.pmpnet.model import move, soft_depth
from depthjax.models.pmpnet.window import blend_over_window
from depthjax.models.v2depth.simulator import Simulation
from depthjax.ops.devices import final_program
from tests.helpers import FIXTURES, MICRO, assert_trees_close

IMAGES = np.random.default_rng(0).random((3, 2, 21, 50, 3), np.float32)
CAMERA = ops.Camera.centred(30.0, 21, 50)
VIEW = View(IMAGES[1], ops.Pose.stereo(np.array([2.0, -2.0])), posed=np.array([True, False]))


def build(name, **changes):
    return {"V2Depth": V2Depth, "PMPNet": PMPNet}[name](canonical_focal=30.0, **MICRO[name] | changes)


def random_variables(module, *arguments):
    """Values that depend on each array's name alone, so that variants share them. It also saves a compilation."""
    shapes = traverse_util.flatten_dict(
        jax.eval_shape(module.init, jax.random.key(0), *arguments or (IMAGES[0], CAMERA, VIEW))
    )

    def draw(path, shape):
        values = np.random.default_rng(list("".join(path).encode())).normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        return np.float32(
            1 + values / 20 if path[-1] in ("scale", "var") else values / 20 if len(shape) < 2 else values
        )

    return traverse_util.unflatten_dict({path: draw(path, leaf.shape) for path, leaf in shapes.items()})


@functools.partial(jax.jit, static_argnums=(0, 4))
def forward(module, variables, camera, view, train):
    options = {"rngs": {"sampling": jax.random.key(0)}, "mutable": ["batch_stats"]}
    return module.apply(variables, IMAGES[0], camera, view, train=train, **options)


def loss_and_gradient(module):
    variables = random_variables(module)

    def loss(params):
        output, _ = forward(module, variables | {"params": params}, CAMERA, VIEW, True)
        own = sum(term.weight * term.total / term.count for term in output.losses.values())
        own += 0 if output.uncertainty is None else output.uncertainty.mean()
        return own + sum(jnp.log(depth).mean() for depth in (*output.intermediates, output.depth))

    return jax.jit(jax.value_and_grad(loss))(variables["params"])


@pytest.mark.parametrize("name", ["V2Depth", "PMPNet"])
def test_depth_has_the_image_size_and_follows_the_focal_length(name):
    module = build(name)
    variables = random_variables(module)
    near, far = (forward(module, variables, ops.Camera.centred(f, 21, 50), None, False)[0].depth for f in (30.0, 60.0))
    assert near.shape == (2, 21, 50)
    assert near.min() > 0
    assert_allclose(far, 2 * near, rtol=1e-6)


@pytest.mark.parametrize("name", ["V2Depth", "PMPNet"])
def test_bfloat16_keeps_parameters_and_depth_in_float32(name):
    half = build(name, dtype=jnp.bfloat16)
    shapes = jax.eval_shape(half.init, jax.random.key(0), IMAGES[0], CAMERA)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype("float32")}
    rough, exact = (forward(m, random_variables(half), CAMERA, None, False)[0].depth for m in (half, build(name)))
    assert rough.dtype == np.float32
    assert 0 < np.abs(rough / exact - 1).mean() < 0.03


@pytest.mark.parametrize("train", [False, True])
def test_prediction_never_depends_on_the_right_image(train):
    module = build("V2Depth")
    variables = random_variables(module)
    (a, stats_a), (b, stats_b) = (forward(module, variables, CAMERA, VIEW._replace(image=i), train) for i in IMAGES[1:])
    assert_trees_close((a.depth, a.intermediates, stats_a), (b.depth, b.intermediates, stats_b))
    assert a.losses["contrastive"].total != b.losses["contrastive"].total
    if not train:
        assert_allclose(forward(module, variables, CAMERA, None, False)[0].depth, a.depth, rtol=1e-4)


def test_examples_without_stereo_are_left_out_of_the_contrastive_loss():
    module = build("V2Depth")
    output, _ = forward(module, random_variables(module), CAMERA, VIEW._replace(present=np.zeros(2, bool)), True)
    assert (output.losses["contrastive"].total, output.losses["contrastive"].count) == (0, 0)


def test_the_surface_error_is_zero_only_where_rays_end_on_the_surface():
    depths, surface = jnp.array([2.0, 4.0]), jnp.array([[[4.0, 4, 4, 2, 4]]])
    ending_at = lambda sample: Simulation(
        None, jax.nn.one_hot(jnp.full((1, 1, 5), sample), 2), depths, 4 / depths[None]
    )
    assert_allclose(ending_at(0).surface_error(surface).ravel() / np.log(2), [1, 0, 1, 1, 1], atol=1e-6)
    assert_allclose(ending_at(1).surface_error(surface).ravel() / np.log(2), [0, 0, 1, 0, 0], atol=1e-6)
    assert ending_at(0).in_frame.ravel().tolist() == [True, True, True, False, False]


def test_the_simulated_view_warps_back_onto_the_reference():
    """With all density at one depth, the simulator's shift and the refiner's warp must cancel."""
    module = build("V2Depth", depth_range=(1.0, 1.0), virtual_baseline=8 / 30)  # A shift of one cell.
    variables = random_variables(module)
    variables["params"]["depth_head"] = jax.tree.map(np.zeros_like, variables["params"]["depth_head"])
    extras = forward(module, variables, CAMERA, None, False)[0].extras
    assert_allclose(extras["simulated_features"][:, :, :-1], extras["reference_features"][:, :, 1:], atol=1e-4)
    assert extras["cost_maps"][:, 0, :, 1:].max() < 1e-4


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_ablation_switch_changes_the_computation(name):
    results = {}
    for row, settings in ABLATIONS[name].items():
        module = build(name, **settings)
        output, _ = forward(module, random_variables(module), CAMERA, VIEW, True)
        results[row] = output.depth, {term: float(value.total) for term, value in output.losses.items()}
    for (row, a), (other, b) in itertools.combinations(results.items(), 2):
        only_the_loss_differs = {row, other} in ({"vvf", "vvf_cl"}, {"vvf_3dva", "full"})
        assert np.allclose(a[0], b[0], rtol=1e-5) == only_the_loss_differs, (row, other)
        assert not only_the_loss_differs or set(a[1].values()) != set(b[1].values())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("V2Depth", {"temporal": True, "per_channel_cost": True}),
        ("PMPNet", {"backbone": "resnet18", "guided": True, "geometric_mean": True}),
        ("PMPNet", {"backbone": "dinov2", "uncertainty": True}),
    ],
)
def test_every_parameter_of_the_variants_gets_a_gradient(name, changes):
    for path, gradient in traverse_util.flatten_dict(loss_and_gradient(build(name, **changes))[1]).items():
        # Softmax ignores a bias on the keys, which only the published weights call for.
        assert 0 < np.abs(gradient).max() < np.inf or path[-2:] == ("key", "bias"), path


@pytest.mark.parametrize("name", ["V2Depth", "PMPNet"])
def test_rematerialisation_changes_no_gradient(name):
    assert_trees_close(loss_and_gradient(build(name, remat=True)), loss_and_gradient(build(name)), 1e-4)


def test_a_final_program_traces_one_iteration_for_all_and_has_the_same_gradient():
    module, calls = build("V2Depth", stages=1, iterations=3), []

    def count(method, arguments, options, context):
        calls.append(context.module.name)
        return method(*arguments, **options)

    variables, expected = random_variables(module), loss_and_gradient(module)
    with final_program(True):
        with nn.intercept_methods(count):
            jax.eval_shape(module.apply, variables, IMAGES[0], CAMERA)
        assert calls.count("depth_layer") == 1
        assert_trees_close(loss_and_gradient(module.clone(remat=True)), expected, 1e-4)


def test_the_gradient_stops_between_stages():
    module = build("V2Depth")
    variables = random_variables(module)
    final = lambda params: forward(module, variables | {"params": params}, CAMERA, None, False)[0].depth.sum()
    gradient = jax.jit(jax.grad(final))(variables["params"])
    assert_array_equal(gradient["depth_head"]["Conv_1"]["kernel"], 0)
    assert np.abs(gradient["simulator"]["density"]["kernel"]).max() > 0


def test_the_number_of_iterations_is_chosen_outside_training_only():
    variables = random_variables(build("V2Depth"))
    run = lambda count, train=False: forward(build("V2Depth", refinements=count), variables, CAMERA, None, train)[0]
    default = run(None)
    for count, expected in enumerate((*default.intermediates, default.depth)):
        assert_allclose(run(count).depth, expected, rtol=1e-5)
    assert run(0, True).extras["iteration_depths"].shape[1] == 3


def test_pmpnet_equations():
    assert soft_depth(jnp.array([0, 50.0, 0]), (1, 100)) == pytest.approx(10)
    assert soft_depth(jnp.zeros(3), (1, 100)) == pytest.approx(37)
    assert soft_depth(jnp.log(jnp.array([3.0, 0, 1])), (1, 81), geometric=True) == pytest.approx(3)
    row = jnp.array([[[1.0, 2, 6]]])
    assert move(row[..., None], jnp.broadcast_to(jnp.array([1.0, 0]), (1, 1, 3, 2))).ravel().tolist() == [2, 6, 6]
    points = jnp.broadcast_to(jnp.array([[0.0, 0], [2, 0]] * 4), (1, 1, 3, 8, 2))
    assert_allclose(blend_over_window(row, points, 0.5), (row + 3.5) / 2)


def test_resnet18_matches_timm(real_data):
    image = np.random.default_rng(0).normal(size=(1, 64, 70, 3)).astype(np.float32)
    nested = {kind: {"resnet18": tree} for kind, tree in random_variables(ResNet18(), image).items()}
    variables = {
        kind: tree["resnet18"] for kind, tree in with_backbone_weights(nested, "timm/resnet18.tv_in1k").items()
    }
    with np.load(FIXTURES / "timm_resnet18.npz") as frozen:
        for index, level in enumerate(jax.jit(ResNet18().apply)(variables, image)):
            assert_allclose(level[..., ::16], frozen[f"level{index}"], atol=1e-4)


def test_local_backbone_weights_reach_both_encoders_or_name_what_is_wrong(tmp_path):
    layer = lambda: {"resnet18": {"layer2_0": {"downsample_0": {"kernel": np.zeros((1, 1, 2, 3))}}}}
    variables, path = {"params": {"feature_net": layer(), "context_net": layer()}}, tmp_path / "w.safetensors"
    weight = np.arange(6, dtype=np.float16).reshape(3, 2, 1, 1)
    safetensors.numpy.save_file({"layer2.0.downsample.0.weight": weight}, path)
    for kernel in jax.tree.leaves(with_backbone_weights(variables, str(path))):
        assert (kernel.dtype, kernel[0, 0].tolist()) == (np.float32, [[0, 2, 4], [1, 3, 5]])
    for tensors, cause in (({"layer2.0.downsample.0.weight": weight[:2]}, "has shape"), ({"x": weight}, "no tensor")):
        safetensors.numpy.save_file(tensors, path)
        with pytest.raises(InputError, match=cause):
            with_backbone_weights(variables, str(path))
    path.write_bytes(b"junk")
    with pytest.raises(InputError, match=r"w\.safetensors: cannot read"):
        with_backbone_weights(variables, str(path))


@pytest.mark.parametrize("size", [(42, 70), (14, 560)])
def test_dinov2_matches_transformers(real_data, size):
    image = np.random.default_rng(0).normal(size=(1, *size, 3)).astype(np.float32)
    shapes = {"dinov2": jax.eval_shape(DINOv2().init, jax.random.key(0), image)["params"]}
    params = with_backbone_weights(shapes, "facebook/dinov2-small")["dinov2"]
    levels = np.stack(jax.jit(DINOv2().apply)({"params": params}, image))
    with np.load(FIXTURES / "transformers_dinov2.npz") as frozen:
        assert_allclose(levels[..., ::16], frozen["x".join(map(str, size))], atol=2e-4, rtol=1e-4)
