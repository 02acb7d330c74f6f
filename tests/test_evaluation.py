import dataclasses
import json
import os
import re
import shutil
import subprocess
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import depthjax
from depthjax import InputError, images
from depthjax.data import open_dataset
from depthjax.data.divisions import division, require_same_division
from depthjax.data.splits import named_split
from depthjax.evaluation import PROTOCOLS, Result, compare, evaluate, score
from depthjax.evaluation.api import plan
from depthjax.evaluation.breakdown import near_edges
from depthjax.evaluation.metrics import NAMES
from depthjax.evaluation.results import FrameScore, bootstrap_interval
from depthjax.inference import export, predict_files
from depthjax.training import train
from depthjax.training.corpus import divisions, open_parts
from tests.helpers import SCENES, SMALL_NET, micro, save_image, scene, write_folder

KITTI = (375, 1242)


def test_scores_match_the_published_evaluation_code(real_data):
    for case in json.loads((real_data / "expected.json").read_text())["scores"]:
        truth = images.read_depth(real_data / case["truth"], case["depth_scale"])
        row, column = np.indices(truth.shape)
        prediction = (case["near"] + case["far"] * np.exp(-case["k"] * row / len(truth))) * (
            1 + 0.2 * np.sin(column / 37)
        )
        scores = score(prediction.astype(np.float32), truth, case["protocol"])
        assert {name: scores[name] for name in case["metrics"]} == pytest.approx(case["metrics"], rel=1e-4)


def test_metrics_of_a_known_case():
    ln2 = np.log(2)
    expected = (0.5, 1, 2**0.5, ln2 / 2**0.5, np.log10(2) / 2, 50 * ln2, 0.5, 0.5, 0.5)
    assert score([[4, 5, 1, 1]], [[2, 5, 0, 80]], "plain") == pytest.approx(dict(zip(NAMES, expected, strict=True)))
    assert score([[5.0]], [[4.0]], "plain")["delta1"] == 0
    assert score([[500.0]], [[40.0]], "plain")["abs_rel"] == 1


@pytest.mark.parametrize(
    ("size", "garg", "kb"),
    [
        ((375, 1242), (153, 371, 44, 1197), (166, 372, 56, 1185)),
        ((370, 1224), (151, 366, 43, 1180), (161, 367, 47, 1176)),
        ((374, 1238), (152, 370, 44, 1193), (165, 371, 54, 1183)),
        ((370, 1226), (151, 366, 44, 1181), (161, 367, 48, 1177)),
        ((376, 1241), (153, 372, 44, 1196), (167, 373, 55, 1184)),
    ],
)
def test_kitti_crops_to_the_pixel(size, garg, kb):
    for name, bounds in (("kitti_bts", garg), ("kitti_newcrfs", kb)):
        assert PROTOCOLS[name].window(size) == (slice(*bounds[:2]), slice(*bounds[2:]))


def test_protocols_are_immutable_and_refuse_other_datasets_shapes():
    with pytest.raises(dataclasses.FrozenInstanceError):
        PROTOCOLS["plain"].max_depth = 1
    for name in ("kitti_newcrfs", "nyu_eigen", "make3d_c1"):
        with pytest.raises(InputError, match="the truth is 9x9"):
            score(np.ones((9, 9)), np.ones((9, 9)), name)


def test_the_two_median_scalings_differ_as_published():
    prediction, truth = np.array([1.0, 2, 3, 4]), np.array([8.0, 2, 9, 40])
    assert PROTOCOLS["kitti_dro"].scale(prediction, truth) == pytest.approx(3)  # The lower middle of 1, 3, 8, 10.
    assert PROTOCOLS["kitti_monodepth2"].scale(prediction, truth) == pytest.approx(8.5 / 2.5)


def test_resizing_and_flip_blends():
    row = np.array([[1.0, 3.0]])
    assert_allclose(PROTOCOLS["kitti_bts"].aligned(row, (1, 4)), [[1, 1.5, 2.5, 3]])
    assert_allclose(PROTOCOLS["kitti_dro"].aligned(row, (1, 3)), [[1, 2, 3]])
    assert_allclose(PROTOCOLS["kitti_monodepth2"].aligned(row, (1, 4)), [[1, 1.2, 2, 3]])
    plain, mirrored = np.full(KITTI, 2.0), np.full(KITTI, 6.0)
    assert_allclose(PROTOCOLS["kitti_dro"].aligned(plain, KITTI, mirrored)[-1, [0, 621, -1]], [6, 3, 2])
    # The ramp starts at the kb crop's edge, column 13, and is flat for a twentieth of its 1216 columns.
    assert_allclose(PROTOCOLS["kitti_newcrfs"].aligned(plain, KITTI, mirrored)[-1, [73, 135, -14]], [6, 4, 2])


def test_a_prediction_of_the_kb_crop_is_pasted_back():
    truth = np.random.default_rng(0).uniform(1, 70, KITTI)
    assert score(truth[23:, 13:1229], truth, "kitti_bts")["abs_rel"] < 1e-6


def test_masked_truth_is_no_measurement():
    truth = np.ma.masked_equal([[2.0, 9.0]], 9)
    assert score([[3.0, 3.0]], truth, "plain")["abs_rel"] == 0.5


def test_make3d_scores_the_strip_with_base_ten_logarithms():
    truth = np.full((55, 305), 75.0)
    truth[17:38] = np.random.default_rng(0).uniform(1, 6, (21, 305))
    truth[20, :5] = 75
    strip = np.kron(truth[17:38], [[1, 9], [9, 9]])  # Nearest takes each block's first pixel.
    assert score(strip * 3, truth, "make3d_c1")["abs_rel"] < 1e-6
    truth[20, :5] = 0
    assert score(strip * 10, truth, "make3d_pmpnet")["rmse_log"] == pytest.approx(1)


@dataclasses.dataclass
class Oracle:
    """Reads depth off the red channel, with an error that grows to the right."""

    tilt: float = 0.0
    metric: bool = True
    required_view: None = None

    def network_maps(self, image, camera, view=None):
        return image[..., 0] * (1 + self.tilt * np.linspace(-1, 1, image.shape[1])), None


def oracle_data(root, depths):
    for index, depth in enumerate(depths):
        save_image(root / f"test/left/{index}.png", np.stack([depth] * 3, -1).astype(np.uint8))
        save_image(root / f"test/depth/{index}.png", depth.astype(np.uint16))
    rows = (f"{index},700,700,{depth.shape[1] / 2},{len(depth) / 2},1" for index, depth in enumerate(depths))
    (root / "test/cameras.csv").write_text("\n".join(["name,fx,fy,cx,cy,depth_scale", *rows]))
    return f"folder:{root}"


def test_the_flip_mirrors_the_image_and_the_prediction_back(tmp_path):
    data = oracle_data(tmp_path, [np.random.default_rng(0).integers(5, 50, KITTI)])
    assert evaluate(Oracle(0.2), data, "kitti_bts").metrics["abs_rel"] > 0.09
    assert evaluate(Oracle(0.2), data, "kitti_newcrfs").metrics["abs_rel"] < 0.02


def test_images_count_equally_and_those_without_truth_are_named(tmp_path):
    data = oracle_data(tmp_path, [np.full((1, 2), 10), np.full((30, 2), 20), np.zeros((2, 2)), np.ones((2, 2))])
    (tmp_path / "test/depth/3.png").unlink()
    result = evaluate(Oracle(0.1), data)
    assert (result.metrics["rmse"], result.without_truth) == (pytest.approx(1.5), ["2", "3"])
    assert list(result.to_json()["by_distance"]) == ["10-20 m", "20-40 m"]
    with pytest.raises(InputError, match=r"0\.png: the prediction has 2 NaN"):
        evaluate(Oracle(np.nan), data)


def test_unknown_scale_needs_median_scaling(tmp_path):
    for subject, data in ((Oracle(metric=False), SCENES), (Oracle(), write_folder(tmp_path, metric=False))):
        with pytest.raises(InputError, match="unknown scale; add --median-scaling"):
            evaluate(subject, data)
        assert evaluate(subject, data, median_scaling=True).conditions["scaling"] == "per image, ratio of medians"


def test_edges_are_jumps_in_dense_truth_and_not_steep_planes():
    truth = np.broadcast_to(100 / np.arange(1, 21)[:, None], (20, 30)).copy()
    assert not near_edges(truth).any()
    truth[:, 15:] /= 2
    assert np.flatnonzero(near_edges(truth)[10]).tolist() == list(range(12, 18))
    assert near_edges(truth * (np.arange(20) % 2)[:, None]) is None


def test_the_interval_has_the_textbook_width_and_widens_for_copies_of_a_scene():
    values = np.random.default_rng(0).normal(size=(400, 1))
    (low, high), _ = bootstrap_interval(values, [""] * 400)
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    (wide_low, wide_high), unit = bootstrap_interval(values.repeat(9, 0), [str(i // 9) for i in range(3600)])
    assert (wide_high - wide_low, unit) == (pytest.approx(high - low, rel=0.15), "scenes")


def test_a_paired_comparison_finds_a_small_consistent_gain(cli, tmp_path):
    def result(values, protocol="plain"):
        return Result(
            protocol, {}, "d", [FrameScore(str(i), "", dict.fromkeys(NAMES, v), {}) for i, v in enumerate(values)]
        )

    base = np.random.default_rng(0).uniform(0.1, 0.9, 30)
    row = compare(result(base), result(base - 0.01))["abs_rel"]
    assert (row["low"], row["difference"], row["high"]) == pytest.approx((-0.01,) * 3)
    for name, values in (("a", base), ("b", base - 0.01)):
        (tmp_path / name).write_text(json.dumps(result(values).to_json()))
    printed = cli("compare", tmp_path / "a", tmp_path / "b")
    assert re.search(r"abs_rel.*the second is better(?s:.*)delta1.*the first is better", printed)
    for other, cause in ((result(base[1:]), "same frames"), (result(base, "kitti_bts"), "differ in protocol")):
        with pytest.raises(InputError, match=cause):
            compare(result(base), other)


@pytest.fixture
def saved_predictions(tmp_path):
    for name in ("a", "b"):
        save_image(tmp_path / f"truth/{name}.png", np.full((4, 12), 2560, np.uint16))
    save_image(tmp_path / "saved/a.PNG", np.full((2, 6), 2816, np.uint16))
    np.save(tmp_path / "saved/b.npy", np.full((4, 12), 13.0))
    return "eval", "--predictions", tmp_path / "saved", "--truth", tmp_path / "truth", "--protocol", "plain"


def test_saved_predictions_are_paired_by_stem(cli, tmp_path, saved_predictions):
    printed = cli(*saved_predictions, "--depth-scale", 256, "--json", tmp_path / "r.json")
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["metrics"]["abs_rel"], result["num_images"], result["protocol"]) == (pytest.approx(0.2), 2, "plain")
    assert all(f"\n{word} " in printed for word in ("truth", "frames", "crop", "range", "scaling", "flip"))
    assert "a.PNG: holds integers" in cli(*saved_predictions, status=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: np.save(d / "b.npy", np.full((4, 12), np.nan)), "b.npy: the prediction has 48 NaN"),
        (lambda d: np.save(d / "b.npy", np.ones((12, 4))), "b.npy: a prediction of shape (12, 4) does not fit"),
        (lambda d: np.save(d / "c.npy", np.ones((4, 12))), "c.npy: no truth"),
        (lambda d: np.save(d / "a_depth.npy", np.ones((4, 12))), "has this name; it has a, b"),
        (lambda d: (d / "b.npy").unlink(), "b.png: no prediction"),
        (lambda d: (d / "b.npy").write_bytes((d / "b.npy").read_bytes()[:-8]), "b.npy: cannot read"),
        (lambda d: save_image(d / "a.PNG", np.ones((4, 12), np.uint8)), "a.PNG: is 8-bit"),
    ],
)
def test_bad_saved_predictions_are_named(cli, tmp_path, saved_predictions, spoil, message):
    spoil(tmp_path / "saved")
    assert message in cli(*saved_predictions, "--depth-scale", 256, status=2)


def test_options_that_cannot_apply_and_outputs_that_would_replace_data_are_refused(cli, tmp_path, saved_predictions):
    for options, message in (
        (("--split", "train"), "--truth is scored as it is"),
        (("--iterations", 0), "go with --model"),
        (("--json", tmp_path / "r", "--report", tmp_path / "r"), "a file each"),
        (("--json", tmp_path / "saved/b.npy"), "named like a depth map"),
    ):
        assert message in cli(*saved_predictions, "--depth-scale", 256, *options, status=2)


def test_validation_is_what_the_models_own_run_held_out(model):
    def scored(**data):
        settings = micro(changes={f"data.{key}": value for key, value in data.items()})
        parts = open_parts(settings)
        description = dataclasses.replace(model.description, config=settings, divisions=divisions(parts))
        trained = dataclasses.replace(model, description=description)
        return [case.name for case in plan(trained, SCENES, split="validation").cases], parts[0]

    for split in ("train", "train:12"):
        names, part = scored(split=split)
        assert names == [frame.name for frame in part.validation] != []
    with pytest.raises(InputError, match="held out no validation frames"):
        scored(validation=False)
    other = types.SimpleNamespace(description="a user's predictor", metric=True, required_view=None)
    assert plan(other, SCENES, split="validation").data == "synthetic, split validation of train"


def test_validation_is_refused_once_the_data_holds_out_frames_that_were_trained_on(tmp_path):
    source = write_folder(tmp_path / "own", 20, splits=("train",))
    train(micro(changes={"data.sources": (source,), "num_steps": 1}), tmp_path / "run")
    export(depthjax.load(tmp_path / "run", model_class=SMALL_NET), "safetensors", tmp_path / "file")
    model = depthjax.load(tmp_path / "file", model_class=SMALL_NET)
    names = lambda data, split="validation": [case.name for case in plan(model, data, split=split).cases]
    assert names(source) == ["f18", "f19"]
    assert len(names(source, "validation:1")) == 1
    for path in list((tmp_path / "own").rglob("f1[89].png")):
        path.unlink()
    for split in ("validation", "val:1"):
        with pytest.raises(InputError, match="own: has changed since the model trained on it"):
            names(source, split)
    numbered_alike = write_folder(tmp_path / "other", 10, splits=("train",), source=f"{SCENES},seed=7")
    assert names(numbered_alike) == ["f09"]


def test_other_scenes_are_other_data_and_a_part_of_a_published_dataset_is_not(model):
    assert plan(model, f"{SCENES.replace('20', '12')},seed=7", split="validation").cases
    with pytest.raises(InputError, match="has changed since"):
        plan(model, SCENES.replace("20", "12"), split="validation")
    published = dataclasses.replace(open_dataset(SCENES), name="kitti")
    earlier = [division(published, [], [])]
    with pytest.raises(InputError, match="has changed since"):
        require_same_division(earlier, published, named_split(published, "validation"))


def test_scores_that_mix_two_models_predictions_say_so(cli, runs, tmp_path):
    source = write_folder(tmp_path / "data", 2, splits=("test",))
    scored = lambda: cli("eval", "--predictions", tmp_path / "o", "--data", source, "--protocol", "plain")
    for image in ("f00.png", "f01.png"):
        predict_files(depthjax.load(runs("V2Depth")), tmp_path / "data/test/left" / image, tmp_path / "o")
    predict_files(depthjax.load(runs("PMPNet")), tmp_path / "data/test/left/f01.png", tmp_path / "o", formats="preview")
    assert "mix" not in scored()
    predict_files(depthjax.load(runs("PMPNet")), tmp_path / "data/test/left/f00.png", tmp_path / "o")
    assert "mix the predictions of 2 models" in scored()


def test_saved_predictions_cannot_stand_for_two_frames_of_one_name(tmp_path):
    source = write_folder(tmp_path / "data", 1)
    np.save(tmp_path / "f00.npy", np.ones((32, 96)))
    with pytest.raises(InputError, match="several splits have f00"):
        evaluate(tmp_path, source, split="all")


def test_a_model_and_its_saved_predictions_score_the_same(model, tmp_path):
    for index in range(4):
        example = scene(index)
        np.save(tmp_path / f"{example.name}.npy", model.predict(example.image, example.camera.fx))
    assert evaluate(tmp_path, SCENES).metrics == pytest.approx(evaluate(model, SCENES).metrics, rel=1e-5)


def test_kitti_frames_without_improved_truth_are_counted_and_the_report_quotes_only_its_protocol(
    cli, runs, real_data, tmp_path
):
    def run(*options):
        data = f"kitti:{real_data / 'official/kitti'}"
        printed = cli("eval", "--model", runs("V2Depth"), "--data", data, "--report", tmp_path / "r.html", *options)
        return printed, (tmp_path / "r.html").read_text()

    assert "0 scored; 2 without truth (2011_09_26_drive_0002_sync_0000000000" in run("--protocol", "kitti_bts")[0]
    assert "V2Depth, Table 1, two frames</th><td>0.061" in run("--protocol", "kitti_dro", "--truth-type", "raw")[1]
    assert "V2Depth, Table" not in run("--protocol", "kitti_newcrfs", "--truth-type", "raw")[1]
    assert "V2Depth, Table" not in run("--protocol", "kitti_newcrfs", "--split", "train")[1]


def test_the_report_in_a_browser(cli, runs, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    data, name = write_folder(tmp_path, 1), "<b id=injected>&amp;"
    for path in list(tmp_path.glob("test/*/f00.png")):
        path.rename(path.with_stem(name))
    cli("eval", "--model", runs("V2Depth"), "--data", data, "--protocol", "plain", "--report", tmp_path / "r.html")
    # The page allows no script, so a page around it does the looking.
    (tmp_path / "look.html").write_text(
        """<iframe src="r.html" width=400 onload="const d = this.contentDocument;
        document.body.textContent = JSON.stringify([[...d.images].filter(i => i.naturalWidth == 600).length,
        d.querySelector('h3').textContent.includes('id=injected'),
        d.querySelector('#injected'), d.documentElement.scrollWidth <= 400])"></iframe>"""
    )
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--headless", "--allow-file-access-from-files", "--dump-dom", f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [browser, *flags, (tmp_path / "look.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "[12,true,null,true]" in shown.stdout


def test_scores_on_truth_of_unknown_scale_do_not_depend_on_that_scale(model, tmp_path):
    first, *others = (
        evaluate(model, write_folder(tmp_path / str(scale), 2, scale=scale, metric=False), median_scaling=True)
        for scale in (256, 1, 1e7)
    )
    for other in others:
        assert len(other.frames) == 2
        for name in ("abs_rel", "silog", "delta1"):
            assert other.metrics[name] == pytest.approx(first.metrics[name], rel=1e-4)
    assert first.conditions["range"] == "0.001 to 80 m, if the scale is known"


def test_frames_that_only_share_their_names_are_not_compared(model):
    ours, theirs = (evaluate(model, source) for source in (SCENES, f"{SCENES},seed=1"))
    assert compare(ours, ours)["abs_rel"]["difference"] == 0
    with pytest.raises(InputError, match="have other truth in each"):
        compare(ours, theirs)
    stored_without = dataclasses.replace(ours, frames=[dataclasses.replace(f, mean_truth=None) for f in ours.frames])
    assert compare(stored_without, ours)["abs_rel"]["difference"] == 0


def test_all_splits_together_keep_frames_of_one_name_apart(model, tmp_path):
    source = write_folder(tmp_path, 1, splits=("test",))
    write_folder(tmp_path, 2, splits=("train",), source=f"{SCENES},seed=1")
    scores = {frame.name: frame.metrics for frame in evaluate(model, source, split="all").frames}
    assert list(scores) == ["test/f00", "train/f00", "f01"]
    assert scores["test/f00"] == evaluate(model, source).metrics != scores["train/f00"]


def test_predictions_are_scored_in_the_units_that_predict_recorded(model, tmp_path):
    example = scene()
    photo = save_image(tmp_path / "a.png", example.image)
    save_image(tmp_path / "mm/a.png", np.round(example.depth.clip(0, 60) * 1000).astype(np.uint16))

    def abs_rel(model, kind, **options):
        predict_files(model, photo, tmp_path / kind, formats=kind)
        return evaluate(tmp_path / kind, truth=tmp_path / "mm", depth_scale=1000, **options).metrics["abs_rel"]

    assert abs_rel(model, "png") == pytest.approx(abs_rel(model, "npy"), abs=1e-3)
    relative = dataclasses.replace(model, description=dataclasses.replace(model.description, metric=False))
    for kind in ("png", "npy"):
        with pytest.raises(InputError, match=rf"a\.{kind}: comes from a model trained on depth of unknown scale"):
            abs_rel(relative, kind)
    assert abs_rel(relative, "npy", median_scaling=True) == abs_rel(model, "npy", median_scaling=True)
    predict_files(relative, photo, tmp_path / "png", formats="npy")
    assert abs_rel(model, "png") == pytest.approx(abs_rel(model, "npy"), abs=1e-3)  # Not the .npy that is left.
    predict_files(model, photo, tmp_path / "png", formats="ply")
    assert evaluate(tmp_path / "png", truth=tmp_path / "mm", depth_scale=1000).metrics["abs_rel"] == abs_rel(
        model, "png"
    )
    predict_files(relative, photo, tmp_path / "npy", formats="preview")
    assert evaluate(tmp_path / "npy", truth=tmp_path / "mm", depth_scale=1000).frames
    predict_files(relative, photo, tmp_path / "npy", formats="npy")
    for later in ("preview", "ply"):  # Each replaces the record.
        predict_files(model, photo, tmp_path / "npy", formats=later)
        with pytest.raises(InputError, match="comes from a model trained on depth of unknown scale"):
            evaluate(tmp_path / "npy", truth=tmp_path / "mm", depth_scale=1000)
    np.save(tmp_path / "npy/a.npy", example.depth.clip(0, 60))  # The user has given it metres since.
    assert evaluate(tmp_path / "npy", truth=tmp_path / "mm", depth_scale=1000).metrics["abs_rel"] < 1e-3


def test_predictions_serve_as_truth_in_their_own_units(model, tmp_path):
    photo = save_image(tmp_path / "a.png", scene().image)
    relative = dataclasses.replace(model, description=dataclasses.replace(model.description, metric=False))
    for name, one, kind in (("npy", model, "npy"), ("png", model, "png"), ("relative", relative, "npy")):
        predict_files(one, photo, tmp_path / name, formats=kind)
    np.save(tmp_path / "png/a.uncertainty.npy", np.ones((2, 2)))
    assert evaluate(tmp_path / "npy", truth=tmp_path / "png", depth_scale=1000).metrics["abs_rel"] < 1e-3
    with pytest.raises(InputError, match="the truth of a has an unknown scale"):
        evaluate(tmp_path / "npy", truth=tmp_path / "relative")


def test_a_second_dataset_is_refused_and_not_dropped(cli, capsys):
    with pytest.raises(SystemExit):
        cli("eval", "--model", "run", "--data", "folder:a", "--data", "folder:b", "--protocol", "plain")
    assert "--data: is given twice" in capsys.readouterr().err
