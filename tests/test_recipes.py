"""The parts of a recipe: loss terms, the optimiser's switches, stereo alone, and uncertainty."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from numpy.testing import assert_allclose, assert_array_equal

import depthjax
from depthjax import InputError, losses, ops, photometric
from depthjax.data import augment
from depthjax.data.batches import stack, to_row
from depthjax.evaluation import Result, sparsification
from depthjax.framing import Framing
from depthjax.training import state as states
from experiments.processes import finish, start
from tests.helpers import SCENES, SMALL_NET, as_arguments, logged, micro, save_image, saved, scene, write_folder

RNG = np.random.default_rng(0)


def test_the_gradient_loss_is_the_mean_over_measured_pairs_and_ignores_scale():
    prediction, truth = RNG.uniform(1, 9, (2, 1, 6, 11)).astype(np.float32)
    truth *= RNG.random(truth.shape) < 0.6
    pairs = [
        abs(np.log(prediction[0, y, x] / truth[0, y, x]) - np.log(prediction[0, v, u] / truth[0, v, u]))
        for y, x in zip(*np.nonzero(truth[0]), strict=True)
        for v, u in zip(*np.nonzero(truth[0]), strict=True)
        if (v - y, u - x) in {(0, 1), (0, 2), (0, 4), (0, 8), (1, 0), (2, 0), (4, 0), (8, 0)}
    ]
    for scale in (1, 7):
        term = losses.gradient_loss(scale * prediction, truth, weight=2.0)
        assert (term.total, term.count, term.weight) == (pytest.approx(sum(pairs), rel=1e-5), len(pairs), 2.0)


def test_appearance_error_matches_ssim_by_its_definition():
    a, b = RNG.random((2, 1, 3, 3, 1), np.float32)
    covariance = np.mean((a - a.mean()) * (b - b.mean()))
    luminance = (2 * a.mean() * b.mean() + 1e-4) / (a.mean() ** 2 + b.mean() ** 2 + 1e-4)
    ssim = luminance * (2 * covariance + 9e-4) / (a.var() + b.var() + 9e-4)
    expected = 0.85 * (1 - ssim) / 2 + 0.15 * abs(a - b)[0, 1, 1, 0]
    assert photometric.appearance_error(a, b)[0, 1, 1] == pytest.approx(expected, rel=1e-4)
    assert_allclose(photometric.appearance_error(a, a), 0, atol=1e-5)


def test_a_near_object_hides_the_background_on_the_side_away_from_the_second_camera():
    disparity = np.float32([1, 1, 1, 1, 1, 1, 3, 3, 1, 1])
    expected = [False, True, True, True, False, False, True, True, True, True]
    assert photometric.visible(disparity).tolist() == expected
    assert photometric.visible(-disparity[::-1]).tolist() == expected[::-1]


def test_the_stereo_error_is_least_at_the_true_depth_on_either_side():
    row = to_row(scene(1, source="synthetic:test=2,size=64x200"), Framing(64, 200, 1.0), with_view=True)
    batch = stack([row, jax.tree.map(np.asarray, augment.mirror(row))])
    view, truth = batch.view._replace(image=batch.view.image / 255), np.where(batch.depth > 0, batch.depth, 500)
    error = jax.jit(
        lambda s, wanted: photometric.stereo_error(truth * s, batch.image / 255, batch.camera, view, wanted)
    )
    everywhere, scales = np.ones(truth.shape, bool), (0.5, 0.8, 1.0, 1.25, 2.0)
    assert np.argmin([error(scale, everywhere) for scale in scales], 0).tolist() == [2, 2]
    slope = jax.jit(jax.jacfwd(error))
    assert (slope(0.7, everywhere) < 0).all()
    assert (slope(1.4, everywhere) > 0).all()
    assert_array_equal(error(2.0, ~everywhere), 0)


def test_stereo_pairs_alone_train_a_metric_model_and_truth_can_be_ignored(cli, tmp_path):
    source = write_folder(tmp_path / "data", 12)
    changes = {"data.sources": (source,), "loss.photometric": 1.0, "num_steps": 60, "log_every": 20}
    depthjax.training.train(micro(changes=changes | {"data.truth_type": "none"}), tmp_path / "ignored")
    for path in (tmp_path / "data/train/depth").iterdir():
        path.unlink()
    assert "loss.photometric=1" in cli(*as_arguments(micro()), "--data", source, "--workdir", tmp_path / "no", status=2)
    depthjax.training.train(micro(changes=changes), tmp_path / "run")
    errors = logged(tmp_path / "run", "photometric")
    assert errors == logged(tmp_path / "ignored", "photometric")
    assert errors[60] < 0.9 * errors[20]
    assert set(logged(tmp_path / "ignored", "depth").values()) == {0}
    model = depthjax.load(tmp_path / "run", model_class=SMALL_NET)
    example = scene()
    near = (example.depth > 0) & (example.depth < 15)
    ratio = model.predict(example.image, example.camera.fx)[near] / example.depth[near]
    assert model.metric
    assert 0.7 < np.median(ratio) < 1.4


def test_the_backbone_has_its_own_rate():
    settings = micro(changes={"optimizer.backbone_rate": 0.25}).optimizer
    params = {"net": {"dinov2": {"kernel": 2.0}, "resnet18": {"bias": 2.0}}, "head": {"kernel": 2.0}}
    moved = states.descend(params, jax.tree.map(lambda _: 1.0, params), 0.5, settings)
    assert moved == {"net": {"dinov2": {"kernel": 1.875}, "resnet18": {"bias": 1.875}}, "head": {"kernel": 1.5}}


def test_a_setting_that_is_newer_than_a_run_cannot_change_on_resuming():
    stored = micro("V2Depth").to_dict()
    del stored["loss"]["photometric"], stored["model"]["shared_encoder"]
    depthjax.training.checks.check_same_run(stored, micro("V2Depth"), "run")
    for key, value in (("loss.photometric", 1.0), ("model.shared_encoder", True)):
        with pytest.raises(InputError, match=key):
            depthjax.training.checks.check_same_run(stored, micro("V2Depth", {key: value}), "run")


def test_the_uncertainty_loss_is_least_at_the_mean_error_and_leaves_depth_alone():
    truth, prediction = np.full((1, 1, 2), 5.0), 5 * np.exp(np.float32([[[0.1, -0.3]]]))
    loss = lambda b, depth: losses.uncertainty_error(b, depth, truth, np.array([True])).sum()
    slope, into_depth = jax.grad(loss, (0, 1))(0.2, prediction)
    assert slope == pytest.approx(0, abs=1e-4)
    assert_array_equal(into_depth, 0)


def test_sparsification_removes_the_most_uncertain_first_and_gains_nothing_from_ties():
    error = np.arange(40.0)
    perfect, reverse, constant = (sparsification.curves(error, rank) for rank in (error, -error, np.ones(40)))
    assert_allclose(perfect["by_uncertainty"], [error[: 40 - 2 * step].mean() for step in range(20)])
    assert_allclose(reverse["by_uncertainty"], [error[2 * step :].mean() for step in range(20)])
    assert_allclose(constant["by_uncertainty"], error.mean())
    areas = [[sparsification.summary([c])[name] for name in ("ause", "aurg")] for c in (perfect, constant, reverse)]
    assert_allclose(areas, [[0, 9.5], [9.5, 0], [19, -9.5]], atol=1e-9)


@pytest.fixture(scope="module")
def uncertain(tmp_path_factory):
    """A run with every new part: a frozen DINOv2, a shared encoder, the extra losses and an uncertainty."""
    model = {"backbone": "dinov2", "encoder_width": 8, "shared_encoder": True, "uncertainty": True, "stages": 1}
    changes = {f"model.{name}": value for name, value in model.items()} | {"optimizer.backbone_rate": 0.0}
    changes |= {"num_steps": 60, "checkpoint_every": 30, "loss.gradient": 1.0, "optimizer.learning_rate": 1e-2}
    depthjax.training.train(micro("V2Depth", changes), workdir := tmp_path_factory.mktemp("uncertain"))
    return workdir


def test_a_frozen_backbone_stays_and_all_else_moves(uncertain):
    before, after = (traverse_util.flatten_dict(saved(uncertain, step)["variables"]) for step in (30, 60))
    assert any("dinov2" in path for path in before)
    for path in before:
        assert np.array_equal(before[path], after[path]) == ("dinov2" in path), path


def test_the_uncertainty_ranks_errors_on_unseen_scenes(cli, uncertain, tmp_path):
    outputs = "--json", tmp_path / "r.json", "--report", tmp_path / "r.html"
    printed = cli("eval", "--model", uncertain, "--data", SCENES, "--protocol", "plain", *outputs)
    result = Result.read(tmp_path / "r.json")
    curve = result.sparsification
    assert curve["by_uncertainty"][0] == pytest.approx(result.metrics["abs_rel"])
    assert curve["by_error"][10] < curve["by_uncertainty"][10] < 0.8 * curve["by_uncertainty"][0]
    assert f"50%: {curve['by_uncertainty'][10]:.3f}" in printed
    assert f"<th>50%</th><td>{curve['by_uncertainty'][10]:.4f}" in (tmp_path / "r.html").read_text()


def test_asking_for_the_uncertainty_changes_no_bit_of_the_depth(uncertain, tmp_path, monkeypatch):
    photo = save_image(tmp_path / "photo.png", scene().image)
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # With the suite's, two programs may round differently.
    check = f"""
import depthjax, numpy
model, photo = depthjax.load({str(uncertain)!r}), {str(photo)!r}
numpy.testing.assert_array_equal(model.predict(photo, uncertainty=True)[0], model.predict(photo))
"""
    finish(start(["--help"], prelude=check))


def test_predict_writes_the_uncertainty_and_filters_points_by_it(cli, uncertain, tmp_path):
    source, model = write_folder(tmp_path / "data", 1, splits=("test",)), depthjax.load(uncertain)
    photo = tmp_path / "data/test/left/f00.png"
    depth, error = model.predict(photo, uncertainty=True)
    on_device = model.predict_on_device(depthjax.images.read_image(photo)[None], uncertainty=True)
    assert_allclose(np.concatenate(on_device), [depth, error], rtol=1e-3)
    assert_array_equal(model.predict(np.stack([depthjax.images.read_image(photo)] * 2), uncertainty=True)[1][1], error)
    limit, points = float(np.median(error)), {}
    for name, options in {"all": (), "sure": ("--max-uncertainty", limit)}.items():
        cli(
            "predict",
            "--model",
            uncertain,
            photo,
            "--out",
            tmp_path / name,
            "--format",
            "npy,ply,uncertainty",
            *options,
        )
        body = (tmp_path / name / "f00.ply").read_bytes().partition(b"end_header\n")[2]
        points[name] = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])["xyz"]
    assert_array_equal(np.load(tmp_path / "all/f00.uncertainty.npy"), error)
    camera = ops.Camera(**json.loads((tmp_path / "all/f00.json").read_text())["intrinsics"])
    columns, rows = np.round(camera.project(jnp.asarray(points["all"][None]))[0]).astype(int).T
    assert 0 < len(points["sure"]) < len(points["all"])
    assert_array_equal(points["sure"], points["all"][error[rows, columns] <= limit])
    assert "1 scored" in cli("eval", "--predictions", tmp_path / "all", "--data", source, "--protocol", "plain")


def test_a_model_without_a_trained_uncertainty_says_so(cli, runs, tmp_path):
    for option in ("--format=uncertainty", "--max-uncertainty=0.1"):
        arguments = "predict", "--model", runs("V2Depth"), "x.png", "--out", tmp_path / "out", "--format=ply", option
        assert "has no uncertainty" in cli(*arguments, status=2)
    stereo = {"model.uncertainty": True, "loss.photometric": 1.0, "data.truth_type": "none"}
    assert not depthjax.training.cost.plan_for(micro("V2Depth", stereo), 1).module().uncertainty
