"""Framing, the order of the data, both pipelines, and augmentation."""

import collections
import dataclasses
import functools
import itertools
import os
import shutil
import tempfile
import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from depthjax import InputError, config, ops
from depthjax.data import Split, augment, batches, builder, open_dataset, row_cache, splits
from depthjax.data.batches import Sampler, TrainingSet, stack, to_row
from depthjax.data.tf_pipeline import tf_batches
from depthjax.framing import Framing
from depthjax.resizing import resize_bilinear, resize_on_device, resize_truth, resize_unrounded
from depthjax.training.cost import plan_for
from tests.helpers import assert_trees_close, micro, save_image, scene, truncate, write_folder

FRAMING = Framing(96, 320, 1.0)


@pytest.mark.parametrize("size", [(5, 7), (13, 40), (9, 11)])
def test_truth_is_resized_to_the_nearest_measurement_in_each_pixel(size):
    rng = np.random.default_rng(0)
    depth = (rng.uniform(1, 9, (19, 53)) * (rng.random((19, 53)) < 0.1)).astype(np.float32)
    resized, scale = resize_truth(depth, size), np.divide(size, depth.shape)
    for cell in np.ndindex(size):
        points = [
            p for p in zip(*np.nonzero(depth), strict=True) if tuple(((np.add(p, 0.5)) * scale).astype(int)) == cell
        ]
        distance = {depth[p]: np.linalg.norm(np.add(p, 0.5) - np.add(cell, 0.5) / scale) for p in points}
        assert distance[resized[cell]] == pytest.approx(min(distance.values())) if points else resized[cell] == 0


def test_bilinear_resizing_matches_jax_and_aligns_corners():
    values = np.random.default_rng(0).random((6, 9), np.float32)
    for size in ((13, 20), (4, 5)):
        expected = jax.image.resize(values, size, "bilinear", antialias=False)
        assert_allclose(resize_bilinear(values, size), expected, atol=1e-5)
        assert_allclose(jax.jit(resize_bilinear, static_argnums=1)(values[None], size)[0], expected, atol=1e-5)
    assert_allclose(resize_bilinear(values, (11, 17), align_corners=True)[::2, ::2], values, atol=1e-6)


@pytest.mark.parametrize("size", [(19, 53), (19, 20), (7, 53), (5, 7), (1, 1), (40, 16), (45, 120)])
def test_unrounded_resizing_is_pillows_on_the_host_and_on_the_device(size):
    image = np.random.default_rng(0).integers(0, 256, (19, 53, 3), np.uint8)[:, ::-1]
    bands = (band.convert("F").resize(size[::-1], Image.Resampling.BILINEAR) for band in Image.fromarray(image).split())
    expected = np.stack([np.asarray(band) for band in bands], -1)
    for resized in (resize_unrounded(image, size), jax.jit(resize_on_device, static_argnums=1)(image[None], size)[0]):
        assert resized.dtype == np.float32
        assert_allclose(resized, expected, atol=1e-4)


def test_resizing_on_the_device_has_the_gradient_of_jaxs_own():
    rng = np.random.default_rng(0)
    images, weights = rng.random((2, 9, 14, 3), np.float32), rng.random((2, 4, 20, 3), np.float32)
    gradient = lambda resize: jax.jit(jax.grad(lambda x: (resize(x) * weights).sum()))(images)
    expected = gradient(lambda x: jax.image.resize(x, weights.shape, "bilinear"))
    assert_allclose(gradient(lambda x: resize_on_device(x, (4, 20))), expected, atol=1e-5)


@pytest.mark.parametrize("size", [(96, 320), (200, 640), (60, 500), (400, 300), (900, 100)])
@pytest.mark.parametrize("purpose", ["for_training", "for_prediction"])
def test_framing_moves_the_camera_with_the_pixels_and_keeps_their_shape(size, purpose):
    camera, image = ops.Camera.centred(200.0, *size), np.zeros((*size, 3), np.uint8)
    image[size[0] // 2 - 4 : size[0] // 2 + 4, size[1] // 2 - 4 : size[1] // 2 + 4] = 255
    place = getattr(FRAMING, purpose)(size, camera)
    canvas, moved = place.image(image)[..., 0].astype(float), place.camera(camera)
    assert canvas.shape == place.canvas
    assert_allclose(
        [(canvas * i).sum() / canvas.sum() for i in np.indices(canvas.shape)], [moved.cy, moved.cx], atol=0.1
    )
    assert (moved.cy, moved.cx) == pytest.approx((47.5, 159.5), abs=0.51)
    assert moved.fy / moved.fx == pytest.approx(1, abs=0.035)


@pytest.mark.parametrize("framing", [FRAMING, Framing(336, 960, 1.16), Framing(20, 60, 1.0)])
def test_any_size_lands_inside_the_training_size(framing):
    sizes = np.exp(np.random.default_rng(0).uniform(0, 9, (3000, 2))).astype(int)
    places = [framing.for_prediction(tuple(size), ops.Camera.centred(1.0, *size)) for size in sizes]
    assert {place.canvas for place in places} == {(framing.height, framing.width)}
    assert all(0 < p.size[0] <= p.canvas[0] and 0 < p.size[1] <= p.canvas[1] for p in places)


def test_each_epoch_has_every_frame_once_and_the_order_depends_on_seed_and_step_alone():
    order = [index for step in range(7) for index in Sampler([3, 4], (), 3, seed=0).indices(step)]
    assert [sorted(order[start : start + 7]) for start in (0, 7, 14)] == [list(range(7))] * 3
    assert order[:7] != order[7:14]
    assert Sampler([3, 4], (), 21, seed=0).indices(0) == order != Sampler([3, 4], (), 21, seed=1).indices(0)


def test_mixtures_follow_their_weights_and_cycle_evenly():
    counts = collections.Counter(Sampler([2, 70], (3, 1), 3000, seed=0).indices(0))
    assert counts[0] == counts[1] == 1125
    assert {counts[index] for index in range(2, 72)} == {10, 11}


def test_both_pipelines_give_the_same_batches_from_any_step(tmp_path):
    source = write_folder(tmp_path, 6)
    (tmp_path / "train/right/f01.png").unlink()
    plans = [plan_for(micro("V2Depth", {"data.sources": (source,), "pipeline": p}), 1) for p in ("memory", "tfds")]
    expected = list(itertools.islice(plans[0].batches(0), 5))
    assert_trees_close(list(itertools.islice(plans[1].batches(2), 3)), expected[2:])
    assert {bool(flag) for batch in expected for flag in batch.view.present} == {True, False}


def stored(source, draws=100, **changes):
    """The rows as `stored_rows` gives them, the plain rows, and the frames that were decoded to get the former."""
    dataset, decoded = open_dataset(source), []

    class Watched(TrainingSet):
        def row(self, index):
            decoded.append(index)
            return super().row(index)

    settings = {"framing": Framing(16, 48, 1.0), "second_view": "right"} | changes
    data = Watched([(frame, "depth") for frame in dataset.split("train").frames], **settings)
    rows = list(map(row_cache.stored_rows(data, [dataset], draws=draws), range(len(data.frames))))
    return rows, [TrainingSet.row(data, index) for index in range(len(rows))], set(decoded)


def test_stored_rows_are_decoded_once_and_again_after_any_change(tmp_path):
    source, table = write_folder(tmp_path), tmp_path / "train/cameras.csv"
    assert stored(source)[2] == {0, 1, 2, 3}
    rows, plain, decoded = stored(source, draws=1)
    assert_trees_close(rows, plain)
    assert jax.tree.map(np.result_type, rows) == jax.tree.map(np.result_type, plain)
    assert decoded == {0}
    for changes in ({"framing": Framing(16, 48, 1.2)}, {"second_view": None}, {"max_depth": 9.0}):
        assert_trees_close(*stored(source, **changes)[:2])
    save_image(tmp_path / "train/right/f02.png", scene().image)
    assert_trees_close(*stored(source)[:2])
    table.write_text(table.read_text().replace(",256,", ",100,"))
    assert_trees_close(*stored(source)[:2])
    earlier = table.stat()
    table.write_text(table.read_text().replace(",100,", ",200,"))
    os.utime(table, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    assert_trees_close(*stored(source)[:2])


def test_rows_follow_a_prepared_dataset_that_was_made_again_in_the_same_place(tmp_path):
    for scale in (256, 100):
        shutil.rmtree(tmp_path / "prepared", ignore_errors=True)
        builder.prepare(open_dataset(write_folder(tmp_path / "source", 2, scale=scale)), tmp_path / "prepared")
        assert_trees_close(*stored(f"folder:{tmp_path / 'prepared'}")[:2])


def test_rows_follow_corrected_names_though_all_sizes_and_times_are_equal(tmp_path):
    source, depths = write_folder(tmp_path / "source", 2, splits=("train",)), tmp_path / "source/train/depth"
    for index, path in enumerate(sorted(depths.iterdir())):
        path.unlink()
        np.save(tmp_path / f"{index}.npy", np.full((32, 96), 5.0 + index))
        os.utime(tmp_path / f"{index}.npy", (1, 1))
    for order in ((0, 1), (1, 0)):
        for frame, index in enumerate(order):
            (link := depths / f"f0{frame}.npy").unlink(missing_ok=True)
            link.symlink_to(tmp_path / f"{index}.npy")
        shutil.rmtree(tmp_path / "prepared", ignore_errors=True)
        builder.prepare(open_dataset(source), tmp_path / "prepared")
        for data in (source, f"folder:{tmp_path / 'prepared'}"):
            assert [row.depth.max() for row in stored(data)[0]] == [5 + index for index in order]


def test_a_cache_that_cannot_be_written_is_done_without_and_an_emptied_set_is_named(tmp_path, monkeypatch):
    source = write_folder(tmp_path / "data", 2)
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEPTHJAX_CACHE", str(tmp_path / "file/cache"))
    assert_trees_close(*stored(source)[:2])
    monkeypatch.setenv("DEPTHJAX_CACHE", str(tmp_path / "cache"))
    stored(source)
    next((tmp_path / "cache").rglob("depthjax.json")).unlink()
    with pytest.raises(InputError, match=r"1\.0\.0: has no depthjax\.json; remove the directory"):
        stored(source)


def test_changing_a_synthetic_example_changes_no_later_one():
    expected = scene().depth.copy()
    scene().depth[:] = 0
    assert_array_equal(scene().depth, expected)


def test_preparing_leaves_nothing_in_the_temporary_directory(tmp_path, monkeypatch):
    dataset = open_dataset(write_folder(tmp_path / "data", 1))
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert len(builder.prepare(dataset, tmp_path / "prepared").split("train").frames) == 1
    assert not list(temporary.iterdir())


def test_rows_are_not_stored_for_a_short_run_or_on_a_nearly_full_disk(tmp_path, monkeypatch):
    source = write_folder(tmp_path / "data")
    monkeypatch.setenv("DEPTHJAX_CACHE", str(tmp_path / "cache"))
    assert_trees_close(*stored(source, draws=7)[:2])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=40_000))
    assert_trees_close(*stored(source)[:2])
    assert not list((tmp_path / "cache").glob("datasets/*"))


def test_resuming_decodes_nothing_that_was_seen():
    seen = []

    class Watched(TrainingSet):
        def row(self, index):
            seen.append(index)
            return super().row(0)

    data = Watched([(open_dataset("synthetic:train=1").split("train").frames[0], "depth")], Framing(8, 24, 1.0), None)
    next(tf_batches(data.row, lambda step: [step, step], 1_000_000))
    assert min(seen) == 1_000_000


def test_a_bad_file_is_named_through_tf_data(tmp_path):
    frames = open_dataset(write_folder(tmp_path)).split("train").frames
    truncate(tmp_path / "train/left/f01.png")
    with pytest.raises(InputError, match=r"^\S*f01\.png: cannot read"):
        next(tf_batches(TrainingSet([(f, "depth") for f in frames], FRAMING, None).row, lambda step: [0, 1], 0))


def test_the_memory_pipeline_refuses_what_does_not_fit(monkeypatch):
    monkeypatch.setattr(batches, "MEMORY_LIMIT_BYTES", 1000)
    with pytest.raises(InputError, match="pipeline=tfds"):
        next(plan_for(micro(), 1).batches(0))


def frames_of(scenes):
    frame = open_dataset("synthetic:train=1").split("train").frames[0]
    return [dataclasses.replace(frame, name=f"{index:03d}", scene=name) for index, name in enumerate(scenes)]


def test_validation_takes_whole_scenes_or_else_the_last_tenth():
    training, held = splits.hold_out(frames_of([f"s{i // 5}" for i in range(100)]))
    assert len(held) == 10
    assert not {frame.scene for frame in training} & {frame.scene for frame in held}
    for scenes in ([""] * 30, ["a"] * 30, ["a", "b"] * 15):
        assert [frame.name for frame in splits.hold_out(frames_of(scenes))[1]] == ["027", "028", "029"]
    assert splits.hold_out(frames_of("abc"))[1] == []


def test_frames_without_a_scene_fill_the_tenth_and_leave_the_scenes_whole():
    held = lambda scenes, *rule: [frame.name for frame in splits.hold_out(frames_of(scenes), *rule)[1]]
    scenes = [f"s{i % 10}" for i in range(39)] + [""]
    assert len({scenes[int(name)] for name in held(scenes)}) == 1
    assert len(held(scenes)) == 4
    assert held(scenes, 1) == ["036", "037", "038", "039"]
    assert held(["park"] + [""] * 29) == ["000", "028", "029"]
    assert held([""] * 10 + ["park"] * 20) == ["007", "008", "009"]


def held_out(scenes, labelled):
    frames = [f if i in labelled else dataclasses.replace(f, truths={}) for i, f in enumerate(frames_of(scenes))]
    return [int(frame.name) for frame in splits.hold_out(frames)[1]]


def test_validation_has_truth_when_only_some_frames_do():
    assert held_out([""] * 30, range(26)) == [24, 25]
    assert held_out([""] * 100, range(9)) == [8]
    assert held_out([""] * 30, ()) == [27, 28, 29]
    assert held_out(["a"] * 300 + ["b"] * 20 + ["c"] * 35, range(298, 320)) == [318, 319]
    scenes = [f"s{i // 20}" for i in range(200)]
    usual = held_out(scenes, range(200))
    assert held_out(scenes, usual) == usual[-2:]
    others = [i for i in range(200) if i not in usual][:60]
    assert held_out(scenes, others) in (others[:20], others[20:40], others[40:])


def test_any_folder_keeps_most_frames_and_most_truth_for_training_and_some_for_validation():
    rng = np.random.default_rng(0)
    for _ in range(100):
        sizes = rng.geometric(rng.uniform(0.02, 0.5), rng.integers(1, 12))
        names = [f"s{i}" if rng.random() < 0.8 else "" for i in range(len(sizes))]
        scenes = np.repeat(names, sizes).tolist() + [names[0]] * 10
        shares = dict(zip(names, rng.choice([0, 0.1, 1], len(sizes)), strict=True))
        labelled = {i for i, name in enumerate(scenes) if rng.random() < shares[name]}
        held = set(held_out(scenes, labelled))
        assert len(held) <= len(scenes) / 5
        assert (len(labelled) > 1) <= len(held & labelled) <= len(labelled) / 2


@pytest.mark.parametrize(("count", "cause"), [(9, "fewer than ten"), (10, "truth for only one")])
def test_an_empty_validation_split_is_explained(count, cause):
    dataset = open_dataset(f"synthetic:train={count}")
    *others, last = dataset.split("train").frames
    frames = [*(dataclasses.replace(frame, truths={}) for frame in others), last]
    split = Split([dataclasses.replace(frame, scene="") for frame in frames], count)
    with pytest.raises(InputError, match=cause):
        splits.named_split(dataclasses.replace(dataset, splits={"train": lambda: split}), "validation")


def test_one_tiny_scene_is_not_all_of_validation():
    frames = frames_of(["a"] * 100 + ["b"] + ["c"] * 100)
    assert [len(splits.hold_out(frames, rule)[1]) for rule in (1, 2)] == [1, 20]


def test_a_limit_in_metres_leaves_truth_of_unknown_scale_alone():
    kept = lambda metric: to_row(dataclasses.replace(scene(), metric=metric), FRAMING, 9, with_view=False).depth
    assert 0 < kept(True).max() <= 9
    assert_array_equal(kept(False), to_row(scene(), FRAMING, with_view=False).depth)


def test_seeded_subsets_are_fixed_and_nested():
    names = lambda split: [f.name for f in splits.named_split(open_dataset("synthetic:train=50"), split).frames]
    assert names("train:3") == ["train_000031", "train_000038", "train_000040"]
    assert set(names("train:3")) < set(names("train:10"))
    assert names("train:99") == names("train")


@pytest.mark.parametrize("kind", ["right", "next"])
def test_augmentation_keeps_camera_depth_and_both_views_consistent(kind):
    batch = stack([to_row(scene(1, kind, "synthetic:test=2"), FRAMING, with_view=True)] * 6)
    keys = jax.random.split(jax.random.key(1), 6)
    out = jax.jit(lambda k, b: augment.augment(k, b, flip=True, colour=0.3, max_zoom=1.6))(keys, batch)

    def errors(depth):
        warped, valid = ops.warp(out.view.image, depth, out.camera, out.view.pose)
        return np.nanmedian(np.where(valid & (out.depth < 15), np.abs(warped - out.image).mean(-1), np.nan), (1, 2))

    assert (errors(out.depth) < 0.8 * np.minimum(errors(out.depth * 1.4), errors(out.depth / 1.4))).all()
    assert np.isin(out.depth, batch.depth).all()
    assert out.camera.fx.max() > 1.2 * batch.camera.fx[0]
    assert set(np.sign(out.view.pose.baseline).tolist()) == {-1, 1}


def test_level_zoom_keeps_flat_ground_at_each_rows_canonical_depth():
    row = to_row(scene(1, source="synthetic:test=2"), FRAMING, with_view=False)
    camera = row.camera._replace(cy=np.float32(30))
    ground = 1.6 * camera.fy / np.maximum(np.arange(96, dtype=np.float32) - 30, 1)[:, None].repeat(320, 1)
    batch, keys = stack([row._replace(depth=ground, camera=camera)] * 4), jax.random.split(jax.random.key(1), 4)
    for level in (True, False):
        out = augment.augment(keys, batch, flip=False, colour=0, max_zoom=1.7, level_zoom=level)
        canonical = out.depth[:, 70:, 0] * camera.fx / out.camera.fx[:, None]
        assert np.allclose(canonical, ground[70:, 0], rtol=0.03) == level


@pytest.mark.parametrize("name", [name for name in config.names() if name.endswith(("plus", "dino", "fast", "tiny"))])
def test_configs_for_a_users_own_data_train_with_the_horizon_in_many_rows(name):
    row = to_row(scene(), Framing(32, 96, 1.0), with_view=False)
    keys = jax.random.split(jax.random.key(0), 256)
    out = jax.jit(functools.partial(augment.augment, **config.load(name).augment))(keys, stack([row] * 256))
    highest, middle, lowest = np.quantile((out.camera.cy + 0.5) / 32, (0.02, 0.5, 0.98))
    assert highest < 0.38
    assert lowest > 0.62
    assert middle == pytest.approx(0.5, abs=0.02)


def test_zoom_keeps_each_pixel_on_its_ray():
    row = to_row(scene(1, source="synthetic:test=2"), FRAMING, with_view=False)
    slopes = lambda camera: camera.unproject(np.ones((96, 320)))
    zoomed = augment.zoom(
        row._replace(image=slopes(row.camera), depth=slopes(row.camera)[..., 0]), 1.5, np.array([0.3, 0.8])
    )
    assert_allclose(zoomed.image, slopes(zoomed.camera), atol=1e-5)
    assert_allclose(zoomed.depth, slopes(zoomed.camera)[..., 0], atol=0.501 / row.camera.fx)


def test_synthetic_scenes_are_seeded_distinct_and_exact():
    first = scene(0, source="synthetic:test=2")
    assert_array_equal(first.image, scene(0, source="synthetic:seed=0,test=1").image)
    others = scene(1, source="synthetic:test=2").image, scene(0, source="synthetic:1").image
    assert all(
        (first.image != image).mean() > 0.5
        for image in (*others, open_dataset("synthetic").split("train").frames[0].image.load())
    )
    road = np.asarray(first.camera.unproject(first.depth))[-3:, 155:175].reshape(-1, 3).astype(float)
    normal = np.linalg.lstsq(road, np.ones(len(road)))[0]
    assert_allclose(road @ normal, 1, atol=1e-4)
    assert 1.62 <= 1 / np.linalg.norm(normal) <= 1.68
