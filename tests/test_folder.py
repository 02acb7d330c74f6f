"""A user's own data, and the prepared form of any data."""

import contextlib
import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from depthjax import InputError
from depthjax.data import builder, load_example, open_dataset
from depthjax.data.camera_table import CameraRow, read_cameras
from depthjax.ops import Camera
from tests.helpers import SCENES, assert_trees_close, save_image, swap_views, truncate, write_folder

CLEAN = "name,fx,fy,cx,cy,baseline_m,depth_scale,scene,metric\ncafé 1,721.5377,721.5,609,172.854,0.54,1000,a,false\n"


def load_all(source, split="train"):
    return [load_example(frame, "depth", "right") for frame in open_dataset(source).split(split).frames]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My cameras,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("name,fx", '"Name","FX"').replace("depth_scale", "Depth Scale").replace("false", "FALSE"),
        CLEAN.replace("\n", ",,\n").replace("metric,", "metric,notes"),
        CLEAN.replace("metric", "metric,scene_type"),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_cameras_read_the_same_however_they_were_saved(tmp_path, text):
    (path := tmp_path / "cameras.csv").write_bytes(text.encode())
    assert read_cameras(path) == {"café 1": CameraRow(Camera(721.5377, 721.5, 609, 172.854), 0.54, 1000, "a", False)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("1000", '"1,000"'), "line 2: depth_scale is '1,000'"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"), "depth_scale is '1.000'"),
        ("name;fx;fy;cx;cy;depth_scale\n*;1.400;1.400;960;540;1.000", "1.400 could be read in two ways"),
        (CLEAN.replace("721.5377", "721,5377"), "line 2: has 10 cells"),
        (CLEAN.replace("721.5377", "-1"), "above zero"),
        (CLEAN.replace("721.5377", "nan"), "finite"),
        (CLEAN.replace("609", ""), "cx is ''"),
        (CLEAN.replace("false", "maybe"), "true or false"),
        (CLEAN.replace("metric", "metrics"), "column 'metrics'"),
        (CLEAN.replace("metric", "Metric (y/n)"), "column 'metric_"),
        (CLEAN.replace("scene", "Scene Name"), "column 'scene_name'"),
        (CLEAN.replace("scene", "sceneID"), "column 'sceneid'"),
        (CLEAN.replace("fx", "f"), "no header"),
        (CLEAN + "café 1,1,1,1,1", "line 3: café 1 has an earlier row"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_or_wrong_cameras_name_the_file_and_cause(tmp_path, content, cause):
    (path := tmp_path / "cameras.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=rf"cameras\.csv.*{cause}"):
        read_cameras(path)


@pytest.mark.parametrize(("fx", "fy"), [(4.2, 4.2), (0.58, 1.92), (100, 1.4)])
def test_a_focal_length_that_is_not_in_pixels_is_refused_where_metres_depend_on_it(tmp_path, fx, fy):
    source = write_folder(tmp_path, 1)
    table, text = (
        tmp_path / "train/cameras.csv",
        f"name,fx,fy,cx,cy,baseline_m,depth_scale,metric\n*,{fx},{fy},9,9,1,256,",
    )
    table.write_text(text + "true")
    with pytest.raises(InputError, match=rf"f00\.png: .* its f[xy] .* should be over .* pixels, not {min(fx, fy)}"):
        load_all(source)
    table.write_text(text + "false")
    assert load_all(source)[0].camera.fx == fx


@pytest.mark.parametrize(("factors", "refused"), [((2, 2), True), ((0.5, 0.5), True), ((1, 0.3), False)])
def test_a_shared_camera_for_another_image_size_is_refused(tmp_path, factors, refused):
    source = write_folder(tmp_path, 2)
    camera = load_all(source)[0].camera.resized(*factors)
    header, row = "name,fx,fy,cx,cy,baseline_m,depth_scale", ",".join(map(str, [*camera, 1, 256]))
    (tmp_path / "train/cameras.csv").write_text(f"{header}\n*,{row}")
    with pytest.raises(InputError, match="png: is 96x32, far from") if refused else contextlib.nullcontext():
        assert load_example(open_dataset(source).split("train").frames[0]).camera == camera
    (tmp_path / "train/cameras.csv").write_text(f"{header}\nf00,{row}\nf01,{row}")
    assert load_all(source)[1].camera == camera


def test_odd_names_and_stray_files_change_nothing(tmp_path):
    source = write_folder(tmp_path, 1)
    (clean,) = load_all(source)
    for part, form in (("left", "NFD"), ("right", "NFC"), ("depth", "NFC")):
        folder = tmp_path / "train" / part
        (folder / "f00.png").rename(folder / unicodedata.normalize(form, "Café 1.2.PNG"))
        for stray in (".DS_Store", "._Café 1.2.PNG", "Thumbs.db"):
            (folder / stray).write_bytes(b"junk")
        folder.rename(folder.with_name(part.title()))
    (odd,) = load_all(source)
    assert odd.name == "Café 1.2"
    assert_trees_close((odd.image, odd.depth, odd.view), (clean.image, clean.depth, clean.view))


def test_rows_match_names_as_spreadsheets_mangle_them(tmp_path):
    for name in ("007", "a", "other"):
        save_image(tmp_path / f"train/left/{name}.png", np.zeros((4, 4, 3), np.uint8))
    (tmp_path / "train/cameras.csv").write_text("name,fx,fy,cx,cy\n7,1,1,1,1\nA.PNG,2,1,1,1\n*,3,1,1,1\ngone,4,1,1,1\n")
    split = open_dataset(f"folder:{tmp_path}").split("train")
    assert ([frame.camera.fx for frame in split.frames], split.missing) == ([1, 2, 3], 1)
    save_image(tmp_path / "train/left/130.010.png", np.zeros((4, 4, 3), np.uint8))
    (tmp_path / "train/cameras.csv").write_text("name,fx,fy,cx,cy\n130.01,5,1,1,1\n*,3,1,1,1\n")
    assert [frame.camera.fx for frame in open_dataset(f"folder:{tmp_path}").split("train").frames] == [3, 5, 3, 3]
    (tmp_path / "train/cameras.csv").write_text("name,fx,fy,cx,cy\n7,1,1,1,1\n007.png,2,1,1,1\n*,3,1,1,1\n")
    with pytest.raises(InputError, match="both mean 007"):
        open_dataset(f"folder:{tmp_path}").split("train")


@pytest.mark.parametrize(
    ("size", "metric", "refused"),
    [
        ((100, 200), True, True),
        ((51, 99), True, False),
        ((100, 50), True, False),
        ((30, 100), True, False),
        ((100, 200), False, False),
    ],
)
def test_one_camera_row_cannot_give_metres_for_images_of_several_scales(tmp_path, size, metric, refused):
    for name, shape in (("a", (50, 100)), ("b", size)):
        save_image(tmp_path / f"train/left/{name}.png", np.zeros((*shape, 3), np.uint8))
    (tmp_path / "train/cameras.csv").write_text(f"name,fx,fy,cx,cy,metric\n*,60,60,50,25,{metric}\n")
    if refused:
        with pytest.raises(InputError, match=r"b\.png: is 200x100 and a\.png is 100x50"):
            load_all(f"folder:{tmp_path}")
    else:
        assert load_all(f"folder:{tmp_path}")[1].image.shape[:2] == size


def test_depth_values_and_marks_for_no_measurement(tmp_path):
    source = write_folder(tmp_path, 2, scale=100)
    save_image(tmp_path / "train/depth/f00.png", np.full((32, 96), 250, np.uint8))
    (tmp_path / "train/depth/f01.png").unlink()
    np.save(tmp_path / "train/depth/f01.npy", np.resize([1.5, np.nan, np.inf, -1], (32, 96, 1)))
    assert [example.depth[0, :4].tolist() for example in load_all(source)] == [[2.5] * 4, [1.5, 0, 0, 0]]


def _pickle_depth(split):
    (split / "depth/f01.png").unlink()
    np.save(split / "depth/f01.npy", np.array([[{}]]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: truncate(s / "left/f01.png"), "left/f01.png: cannot read"),
        (lambda s: truncate(s / "depth/f01.png"), "depth/f01.png: cannot read"),
        (lambda s: save_image(s / "depth/f01.png", np.ones((96, 32), np.uint16)), "depth/f01.png: is 32x96"),
        (lambda s: save_image(s / "depth/f01.png", np.ones((32, 96, 3), np.uint8)), "depth/f01.png: is a picture"),
        (lambda s: save_image(s / "right/f01.png", np.ones((9, 9, 3), np.uint8)), "right/f01.png: is 9x9"),
        (lambda s: shutil.copy(s / "left/f01.png", s / "left/f01.jpg"), "have the same name"),
        (
            lambda s: (s / "cameras.csv").write_text("name,fx,fy,cx,cy,baseline_m\n*,50,50,48,16,1"),
            "f00.png: holds integers",
        ),
        (lambda s: (s / "cameras.csv").write_text("name,fx,fy,cx,cy\n*,1,1,1,1"), "no baseline_m for f00"),
        (lambda s: (s / "cameras.csv").write_text("name,fx,fy,cx,cy\nf00,1,1,1,1"), "no row for f01"),
        (lambda s: (s / "cameras.csv").unlink(), "cameras.csv: No such file"),
        (_pickle_depth, "f01.npy: cannot read"),
        (lambda s: (s / "depth/f01.png").rename(s / "depth/f01.tiff"), "f01.tiff: has a type that is not read"),
        (lambda s: [p.rename(p.with_stem(p.stem + "_R")) for p in list((s / "right").iterdir())], "it has f00_R"),
        (lambda s: shutil.rmtree(s / "depth") or (s / "depth").symlink_to("gone"), "is a link to gone"),
    ],
)
def test_bad_input_stops_prepare_and_leaves_nothing_that_looks_whole(cli, tmp_path, spoil, message):
    write_folder(tmp_path / "in", 2)
    spoil(tmp_path / "in/train")
    assert message in cli("prepare", "folder", tmp_path / "in", "--data-dir", tmp_path / "out", status=2)
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.is_file() and path.name != ".lock"] == []


def test_prepared_examples_equal_the_originals_and_tfds_reads_them(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(builder, "_FRAMES_PER_SHARD", 3)
    source = open_dataset(SCENES)
    directory = builder.prepare(source, tmp_path, views=["right", "next"]).source
    for view in ("right", "next"):
        frames = zip(
            source.split("test").frames, open_dataset(f"synthetic:{tmp_path}").split("test").frames, strict=True
        )
        for a, b in ((load_example(f, "depth", view) for f in pair) for pair in frames):
            assert (a.name, a.scene, a.camera, a.metric) == (b.name, b.scene, b.camera, b.metric)
            assert_trees_close((a.image, a.depth, a.view), (b.image, b.depth, b.view))
    assert tfds.builder_from_directory(directory).as_data_source("test")[3]["name"] == b"test_000003"


def test_prepare_repeats_safely_and_never_touches_the_source(cli, tmp_path):
    source, command = tmp_path / "in", ("prepare", "folder", tmp_path / "in", "--data-dir", tmp_path / "out")
    write_folder(source, 2, splits=("train", "rainy day"))
    (tmp_path / "out/folder/.incomplete/folder/1.0.0").mkdir(parents=True)  # As a kill leaves it.
    snapshot = lambda: {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    before = snapshot()
    (tmp_path / "out/folder/.lock").touch()
    with pytest.raises(InputError, match="prepare has not finished"):
        open_dataset(f"folder:{tmp_path / 'out'}")
    assert cli(*command) == cli(*command)
    assert "inside the source" in cli(*command[:-1], source / "prepared", status=2)
    assert snapshot() == before
    assert_array_equal(
        load_all(f"folder:{tmp_path / 'out'}", "rainy day")[1].depth, load_all(f"folder:{source}")[1].depth
    )
    write_folder(source, 2, splits=("train",), scale=100)
    assert "prepared from other files" in cli(*command, status=2)


def test_the_cache_follows_changes_to_the_source(tmp_path):
    first = lambda scale: builder.prepare(open_dataset(write_folder(tmp_path, 1, scale=scale))).split("train").frames[0]
    assert_array_equal(first(256).truths["depth"].load() * 2, first(128).truths["depth"].load())


def test_damaged_or_newer_prepared_data_is_refused(tmp_path):
    builder.prepare(open_dataset(SCENES), tmp_path)
    truncate(next(tmp_path.rglob("*train.array_record*")))
    with pytest.raises(InputError, match="damaged"):
        load_all(f"synthetic:{tmp_path}")
    index = next(tmp_path.rglob("depthjax.json"))
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        open_dataset(f"synthetic:{tmp_path}")


@pytest.mark.parametrize(
    ("scale", "swap", "verdict"),
    [(256, False, "fits the left"), (1024, False, "at 0.25 times"), (128, False, "at 2 times"), (256, True, "swapped")],
)
def test_prepare_exposes_a_wrong_scale_or_a_swapped_pair(cli, tmp_path, scale, swap, verdict):
    split = tmp_path / "in/train"
    write_folder(split.parent, 4, splits=("train",), scale=scale, source="synthetic:train=4")
    save_image(split / "depth/f03.png", np.zeros((96, 320), np.uint16))
    if swap:
        swap_views(split)
    printed = cli("prepare", "folder", split.parent, "--data-dir", tmp_path / "out")
    assert verdict in printed
    assert "1 depth maps have no measurement: f03" in printed
    assert (tmp_path / "out/folder/train.jpg").stat().st_size > 5000


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda s: None, "left and right are in order"),
        (swap_views, "look swapped"),
        (lambda s: shutil.copytree(s / "left", s / "right", dirs_exist_ok=True), "may be copies"),
    ],
)
def test_prepare_checks_stereo_pairs_that_have_no_depth(cli, tmp_path, spoil, verdict):
    write_folder(tmp_path / "in", 2, splits=("train",))
    shutil.rmtree(tmp_path / "in/train/depth")
    spoil(tmp_path / "in/train")
    printed = cli("prepare", "folder", tmp_path / "in", "--data-dir", tmp_path / "out [1]")
    assert "2 have a right view" in printed
    assert verdict in printed
    assert (tmp_path / "out [1]/folder/train.jpg").stat().st_size > 5000


def test_a_name_that_is_not_utf8_is_prepared(tmp_path):
    source, name = write_folder(tmp_path / "in", 1, splits=("train",)), os.fsdecode(b"caf\xe9")
    for path in list(tmp_path.rglob("f00.png")):
        path.rename(path.with_stem(name))
    (frame,) = builder.prepare(open_dataset(source), tmp_path / "out").split("train").frames
    assert frame.name == name
    assert_array_equal(frame.image.load(), load_all(source)[0].image)


def test_resized_copies_cannot_share_a_camera_whatever_shape_the_first_image_has(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/cameras.csv").write_text("name,fx,fy,cx,cy\n*,50,50,20,10\n")
    for name, size in {"a": (40, 40), "b": (20, 60), "c": (21, 61)}.items():
        save_image(tmp_path / f"train/left/{name}.png", np.zeros(size, np.uint8))
    assert len(load_all(f"folder:{tmp_path}")) == 3
    save_image(tmp_path / "train/left/d.png", np.zeros((40, 120), np.uint8))
    with pytest.raises(InputError, match=r"d\.png: is 120x40 and b\.png is 60x20"):
        load_all(f"folder:{tmp_path}")
