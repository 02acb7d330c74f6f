"""The published datasets: real samples where there are any, else files written to the documented format."""

import functools
import hashlib
import http.server
import json
import shutil
import threading

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

import depthjax
from depthjax import InputError
from depthjax.data import load_example, open_dataset
from depthjax.data.readers import kitti, make3d, vkitti2
from depthjax.data.readers.nyu import bts, labelled
from depthjax.data.split_lists import PublishedList, read_rows
from depthjax.lazy_tensorflow import tensorflow
from depthjax.training import corpus
from tests.helpers import SMALL_NET, logged, micro, save_image, truncate

NYU_IMAGE = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
NYU_DEPTH = np.linspace(1, 9, 480 * 640, dtype=np.float32).reshape(480, 640)


@pytest.fixture
def official(real_data):
    return real_data / "official"


def first(source, split, truth="depth", view="right", split_dir=None):
    return load_example(open_dataset(source, split_dir).split(split).frames[0], truth, view)


def own_nyu_list(folder):
    rows = [f"/unknown_scene/rgb_{n:05d}.jpg /unknown_scene/sync_depth_{n:05d}.png 518.8579" for n in (0, 50, 100)]
    (folder / bts.LISTS["train"].name).write_text("\r\n".join(rows))
    return folder


def test_kitti_scans_project_as_the_published_truth(real_data):
    frames = open_dataset(f"kitti:{real_data / 'official/kitti'}").split("test").frames
    for case in json.loads((real_data / "expected.json").read_text())["scans"]:
        frame = next(frame for frame in frames if frame.truths["raw"].origin == real_data / case["scan"])
        depth = frame.truths["raw" if case["quantity"] == "camera z" else "scanner_x"].load()[153:371, 44:1197]
        assert (np.count_nonzero(depth), depth.sum(dtype=float)) == (
            case["points"],
            pytest.approx(case["sum_m"], rel=1e-6),
        )


def test_kitti_camera_and_both_truths_agree(official):
    improved, raw = (first(f"kitti:{official / 'kitti'}", "train", truth) for truth in ("improved", "raw"))
    assert improved.camera == (721.5377, 721.5377, 609.5593, 172.854)
    assert improved.view.pose.baseline == pytest.approx(0.5327, abs=1e-4)
    both = (improved.depth > 0) & (raw.depth > 0)
    assert np.median(raw.depth[both] / improved.depth[both]) == pytest.approx(1, abs=0.015)


def test_kitti_names_truncated_scans_eight_bit_truth_and_resized_images(official, tmp_path):
    shutil.copytree(official / "kitti", root := tmp_path / "kitti", copy_function=shutil.copyfile)
    frame = open_dataset(f"kitti:{root}").split("train").frames[0]
    frame.truths["raw"].origin.write_bytes(bytes(100))
    save_image(frame.truths["improved"].origin, np.ones((375, 1242), np.uint8))
    for truth, cause in (("raw", r"0005\.bin: is truncated"), ("improved", r"0005\.png: is 8-bit")):
        with pytest.raises(InputError, match=cause):
            load_example(frame, truth)
    save_image(frame.image.origin, np.ones((192, 640, 3), np.uint8))
    with pytest.raises(InputError, match="is 640x192, but its camera is for 1242x375"):
        load_example(frame)


def test_pinned_checksums_are_those_of_the_published_lists(official):
    for published in (*kitti.LISTS.values(), *bts.LISTS.values(), labelled.SPLITS):
        content = next(official.rglob(published.name)).read_bytes()
        assert (hashlib.sha256(content).hexdigest(), len(content)) == (published.sha256, published.size)


def test_a_list_is_the_published_one_however_it_was_saved_and_only_with_all_its_frames(official, tmp_path):
    (tmp_path / "nyu/inner/sync").mkdir(parents=True)
    for source, lists, folder in ((f"kitti:{official / 'kitti'}", kitti, tmp_path), (f"nyu:{tmp_path}", bts, None)):
        for split, published in lists.LISTS.items():
            lines = next(official.rglob(published.name)).read_text().splitlines()
            for kept, own in ((lines[::-1], False), (lines[1:], True)):
                (tmp_path / published.name).write_text("\r\n".join(kept))
                assert open_dataset(source, folder).splits[split]().own_list == own
    lines = next(official.rglob("nyu2_test.csv")).read_text().splitlines()
    (tmp_path / "densedepth").mkdir()
    for kept, own in ((lines[::-1], False), (lines[1:], True)):
        (tmp_path / "densedepth/nyu2_test.csv").write_text("\n".join(kept))
        assert open_dataset(f"nyu:{tmp_path / 'densedepth'}").splits["test"]().own_list == own
    indices = scipy.io.loadmat(official / "nyu/splits.mat")["testNdxs"].ravel().astype(int) - 1
    assert (labelled.SPLITS.differs(indices), labelled.SPLITS.differs(indices[1:])) == (False, True)


@pytest.mark.parametrize("outer", ["Test134_and_Train400", "Test134", "Train400"])
def test_make3d_is_split_by_the_innermost_archive(tmp_path, outer):
    for folder, name in (("Train400Img", "a"), ("Test134/images", "b")):
        save_image(tmp_path / outer / folder / f"img-{name}.jpg", NYU_IMAGE)
    dataset = open_dataset(f"make3d:{tmp_path / outer}")
    assert [[frame.name for frame in dataset.split(name).frames] for name in ("train", "test")] == [["a"], ["b"]]


def test_make3d_test_frames_are_never_taken_for_training(tmp_path, monkeypatch):
    monkeypatch.setitem(make3d._FRAMES, "train", 1)
    for name in ("train", "Test"):
        save_image(tmp_path / name / f"img-{name}.jpg", NYU_IMAGE)
    assert [frame.name for frame in open_dataset(f"make3d:{tmp_path}").split("train").frames] == ["train"]
    (tmp_path / "Test").rename(tmp_path / "others")
    with pytest.raises(InputError, match="test frames may be among them"):
        open_dataset(f"make3d:{tmp_path}").split("train")


def test_a_test_split_with_too_many_frames_is_not_the_published_one(tmp_path, monkeypatch):
    monkeypatch.setitem(make3d._FRAMES, "test", 1)
    for name, own in (("a", False), ("a (1)", True)):
        save_image(tmp_path / "Test134" / f"img-{name}.jpg", NYU_IMAGE)
        assert open_dataset(f"make3d:{tmp_path}").split("test").own_list == own


def test_a_truth_type_applies_only_to_datasets_that_offer_a_choice(official):
    sources = tuple(f"{name}:{official / name}" for name in ("kitti", "make3d"))
    parts = corpus.open_parts(micro(changes={"data.sources": sources, "data.truth_type": "raw"}))
    assert [part.truth_type for part in parts] == ["raw", "depth"]


def test_kitti_stereo_depth_is_focal_times_baseline_over_disparity(official):
    example = first(f"kitti_stereo:{official / 'kitti/stereo2015'}", "train")
    disparity = depthjax.images.read_depth(official / "kitti/stereo2015/training/disp_occ_0/000002_10.png", 256)
    assert_allclose((example.depth * disparity)[disparity > 0], 721.5377 * 0.5327, rtol=1e-4)
    assert_array_equal(example.depth > 0, disparity > 0)


def test_drivingstereo_cameras_baseline_and_double_size_truth(official):
    source = f"drivingstereo:{official / 'drivingstereo'}"
    training, test = first(source, "train"), first(source, "test")
    assert training.camera == pytest.approx((1003.556, 1003.556, 455.689, 197.6634))
    assert training.view.pose.baseline == pytest.approx(0.54461, abs=1e-5)
    assert (test.image.shape, test.depth.shape) == ((400, 881, 3), (800, 1762))
    assert 0.23 < (training.depth > 0).mean() < 0.28
    narrow = load_example(open_dataset(source).split("train").frames[-1], "depth")
    assert (narrow.image.shape[1], narrow.camera.fx, narrow.depth) == (879, pytest.approx(1001.496), None)


def test_make3d_has_z_for_training_and_ray_length_for_scoring(official):
    z, ray = (first(f"make3d:{official / 'make3d'}", "train", truth) for truth in ("depth", "ray_length"))
    assert (z.image.shape, z.depth.shape, z.camera.fx) == ((2272, 1704, 3), (55, 305), pytest.approx(2266))
    assert ray.depth.max() < 80
    assert_array_equal(z.depth > 0, ray.depth > 0)
    assert np.median(z.depth[z.depth > 0] / ray.depth[z.depth > 0]) == pytest.approx(0.95, abs=0.02)


def test_nyu_bts_and_densedepth_are_in_metres(official, tmp_path):
    holes = first(f"nyu:{official / 'nyu/bts'}", "train", "raw", split_dir=own_nyu_list(tmp_path))
    filled = first(f"nyu:{official / 'nyu/densedepth'}", "test", "inpainted")
    assert holes.camera == filled.camera == (518.8579, 519.46961, 325.58245, 253.73617)
    assert 0.25 < (holes.depth == 0).mean() < 0.34
    assert 0.7 < filled.depth.min() < filled.depth.max() < 10
    assert 0.7 < holes.depth[holes.depth > 0].min() < holes.depth.max() <= 10


@pytest.mark.parametrize(
    ("name", "folder", "split", "protocol", "scored", "missing"),
    [
        ("kitti", "kitti", "train", "kitti_newcrfs", 3, 23155),
        ("kitti", "kitti", "test", "kitti_monodepth2", 2, 695),
        ("kitti_stereo", "kitti/stereo2015", "train", "kitti_dro", 1, 198),
        ("drivingstereo", "drivingstereo", "test", "plain", 3, 7748),
        ("nyu", "nyu/densedepth", "test", "nyu_eigen", 4, 650),
        ("nyu", "nyu/bts", "train", "nyu_eigen", 3, 0),
        ("make3d", "make3d", "train", "make3d_c1", 3, 397),
        ("make3d", "make3d", "all", "make3d_pmpnet", 3, 531),
    ],
)
def test_partial_downloads_prepare_train_and_evaluate(
    cli, official, tmp_path, name, folder, split, protocol, scored, missing
):
    lists = own_nyu_list(tmp_path)
    printed = cli("prepare", name, official / folder, "--data-dir", tmp_path / "d", "--split-dir", lists)
    assert "PROBLEM" not in printed
    assert ("fits the left" in printed) == (name not in ("nyu", "make3d"))
    source = f"{name}:{official / folder}" if folder == "nyu/densedepth" else f"{name}:{tmp_path / 'd'}"
    settings = {"num_steps": 1, "pipeline": "tfds"} | (
        {} if folder == "nyu/densedepth" else {"data.sources": (source,)}
    )
    depthjax.training.train(micro(changes=settings), tmp_path / "w")
    assert 0 < logged(tmp_path / "w", "depth")[1] < 5
    model = depthjax.load(tmp_path / "w", model_class=SMALL_NET)
    direct, stored = (
        depthjax.evaluation.evaluate(model, f"{name}:{where}", protocol, split=split, split_dir=lists)
        for where in (official / folder, tmp_path / "d")
    )
    assert direct == stored
    assert (len(direct.frames), direct.missing) == (scored, missing)
    assert ("not by the published list" in str(direct)) == (folder == "nyu/bts")
    assert (f"{missing} of the split are missing" in str(direct)) == bool(missing)


def test_stereo_2015_is_never_mixed_into_eigen_training(official, tmp_path):
    sources = f"kitti:{official / 'kitti'}", f"kitti_stereo:{official / 'kitti/stereo2015'}"
    with pytest.raises(InputError, match="spoil the test"):
        depthjax.training.train(micro(changes={"data.sources": sources}), tmp_path)


def test_vkitti2_in_separate_trees(tmp_path):
    for scene_name in (vkitti2.TEST_SCENE, next(name for name in vkitti2.SCENES if name != vkitti2.TEST_SCENE)):
        for number in range(2):
            for camera in range(2):
                path = f"rgb/{scene_name}/fog/frames/rgb/Camera_{camera}/rgb_{number:05d}.jpg"
                save_image(tmp_path / path, np.full((2, 2, 3), 50 * camera + 100 * number, np.uint8))
            path = f"depth/{scene_name}/fog/frames/depth/Camera_0/depth_{number:05d}.png"
            save_image(tmp_path / path, np.array([[65535, 1234], [0, 65534]], np.uint16))
        (text := tmp_path / "textgt" / scene_name / "fog").mkdir(parents=True)
        rows = [(number, camera) for number in (1, 0) for camera in (1, 0)]
        pose = lambda z: f"1 0 0 0 0 1 0 0 0 0 1 {z} 0 0 0 1"
        (text / "intrinsic.txt").write_text("h\n" + "\n".join(f"{n} {c} {725 + c + 2 * n} 725 0.5 1" for n, c in rows))
        (text / "extrinsic.txt").write_text("h\n" + "\n".join(f"{n} {c} {pose(5 - n + 9 * c * n)}" for n, c in rows))
    right, following = (first(f"vkitti2:{tmp_path}", "train", view=view) for view in ("right", "next"))
    assert right.camera == (725, 725, 0.5, 1)
    assert_allclose(right.depth, [[0, 12.34], [0, 655.34]], rtol=1e-6)
    assert (right.view.image[0, 0, 0], right.view.pose.baseline) == (50, pytest.approx(0.532725))
    assert (following.view.image[0, 0, 0], following.view.pose.translation.tolist()) == (100, [0, 0, -1])
    assert right.scene != first(f"vkitti2:{tmp_path}", "test").scene == "Scene01"
    assert sum(listing().expected for listing in open_dataset(f"vkitti2:{tmp_path}").splits.values()) == 21260
    (text / "intrinsic.txt").write_text("h\n" + "\n".join(f"{n} {c} 725 725 620.5 187" for n, c in rows))
    with pytest.raises(InputError, match="jpg: is 2x2, but its camera is for 1242x375"):
        first(f"vkitti2:{tmp_path}", "train")


def test_nyu_labelled_file_is_transposed_and_its_split_is_one_based(tmp_path):
    with h5py.File(tmp_path / labelled.FILE, "w") as file:
        file["images"] = np.stack([NYU_IMAGE.T * 0, NYU_IMAGE.T])
        file["rawDepths"], file["depths"] = (np.stack([NYU_DEPTH.T, NYU_DEPTH.T + extra]) for extra in (1, 2))
        names = [
            file.create_dataset(n, data=np.array([*n.encode()], np.uint16)[:, None]) for n in ("a_0001", "den_0003b")
        ]
        file["scenes"] = np.array([[name.ref for name in names]], h5py.ref_dtype)
    scipy.io.savemat(tmp_path / "splits.mat", {"trainNdxs": np.uint16([[1]]), "testNdxs": np.uint16([[2]])})
    for source in (tmp_path, tmp_path / labelled.FILE):
        raw, filled = (first(f"nyu:{source}", "test", truth) for truth in ("raw", "inpainted"))
        assert (raw.name, raw.scene) == ("00001", "den_0003")
        assert_array_equal(raw.image, NYU_IMAGE)
        assert_array_equal([raw.depth, filled.depth], [NYU_DEPTH + 1, NYU_DEPTH + 2])
    scipy.io.savemat(tmp_path / "splits.mat", {"trainNdxs": np.uint16([[0]]), "testNdxs": np.uint16([[1]])})
    for split in ("train", "test"):
        with pytest.raises(InputError, match=r"splits\.mat: has a frame number below 1"):
            open_dataset(f"nyu:{tmp_path}").split(split)


@pytest.mark.parametrize(
    "file",
    [
        labelled.FILE,
        "nyu2_test.csv",
        "nyu_depth_v2-validation.tfrecord-00000-of-00001",
        "official_splits/test/den/rgb_00001.jpg",
    ],
)
def test_two_copies_of_nyu_are_refused_and_a_link_is_no_copy(tmp_path, file):
    (tmp_path / bts.LISTS["test"].name).write_text("den/rgb_00001.jpg den/sync_depth_00001.png")
    (tmp_path / "a" / file).parent.mkdir(parents=True)
    (tmp_path / "a" / file).touch()
    (tmp_path / "a/nyu2_test").mkdir()
    (tmp_path / "link").symlink_to("a")
    if file.endswith(".csv"):  # A list alone is no copy either.
        (tmp_path / file).touch()
    dataset = open_dataset(f"nyu:{tmp_path}", tmp_path)
    if file.endswith(".jpg"):  # BTS's folders are looked for split by split.
        assert len(dataset.split("test").frames) == 1
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(InputError, match=rf"{tmp_path}/a\S* and {tmp_path}/b\S* each hold NYU"):
        open_dataset(f"nyu:{tmp_path}", tmp_path).split("test")


def test_an_archive_and_a_labelled_set_that_is_passed_over_are_named(cli, tmp_path):
    for name in ("nyu_data.zip", "nyu2_train.csv", labelled.FILE):
        (tmp_path / name).touch()
    attempt = lambda source: cli("prepare", "nyu", source, "--data-dir", tmp_path / "d", status=2)
    assert "nyu_data.zip: is a file; name a directory, after unpacking" in attempt(tmp_path / "nyu_data.zip")
    assert f"give nyu:{tmp_path / labelled.FILE}" in attempt(tmp_path)


@pytest.mark.parametrize("parents", [("", ""), ("sync", "official_splits"), ("a/b", "c")])
def test_the_two_archives_of_nyu_bts_may_be_unpacked_apart(tmp_path, parents):
    for split, parent, folder in zip(("train", "test"), parents, ("sync", "official_splits/test"), strict=True):
        save_image(tmp_path / parent / folder / split / "rgb_00001.jpg", NYU_IMAGE)
        (tmp_path / bts.LISTS[split].name).write_text(f"{split}/rgb_00001.jpg {split}/sync_depth_00001.png 518.8579")
    dataset = open_dataset(f"nyu:{tmp_path}", tmp_path)
    assert [dataset.split(name).frames[0].name for name in ("train", "test")] == ["train_rgb_00001", "test_rgb_00001"]


def test_densedepth_training_maps_have_255_for_ten_metres(tmp_path):
    folder = "data/nyu2_train/den_0003b_out"
    save_image(tmp_path / folder / "7.jpg", NYU_IMAGE)
    save_image(tmp_path / folder / "7.png", np.full((480, 640), 51, np.uint8))
    (tmp_path / "data/nyu2_train.csv").write_text(f"{folder}/7.jpg,{folder}/7.png\n")
    example = first(f"nyu:{tmp_path}", "train", "inpainted")
    assert (example.scene, example.depth[0, 0]) == ("den_0003", pytest.approx(2))


def test_nyu_as_tfds_stores_it(tmp_path):
    import tensorflow_datasets as tfds

    features = tfds.builder("nyu_depth_v2", data_dir=tmp_path / "unused").info.features
    (shard := tmp_path / "nyu_depth_v2/0.0.1/nyu_depth_v2-validation.tfrecord-00000-of-00001").parent.mkdir(
        parents=True
    )
    with tensorflow().io.TFRecordWriter(str(shard)) as writer:
        for image in (NYU_IMAGE * 0, NYU_IMAGE):
            writer.write(features.serialize_example({"image": image, "depth": NYU_DEPTH.astype(np.float16)}))
    example = load_example(open_dataset(f"nyu:{tmp_path}").split("test").frames[1], "depth")
    assert_array_equal(example.image, NYU_IMAGE)
    assert_array_equal(example.depth, NYU_DEPTH.astype(np.float16))
    shutil.copy(shard, f"{shard}.1")  # as a second download is named
    content = bytearray(shard.read_bytes())
    content[1000] ^= 1
    shard.write_bytes(content)
    damaged, sound = open_dataset(f"nyu:{tmp_path}").split("test").frames
    assert_array_equal(load_example(sound, "depth").depth, example.depth)
    with pytest.raises(InputError, match="00001: the record at byte 12 is damaged: its checksum differs"):
        load_example(damaged, "depth")
    truncate(shard).write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match="00001: is truncated"):
        open_dataset(f"nyu:{tmp_path}").split("test")


@pytest.mark.parametrize(
    "text",
    ["/a/b.png a/c.png 7", "\ufeffa\\b.png\ta\\c.png\t7\r\n\r\n", 'Title\nimage;depth\n\n"a/b.png";"a/c.png";7\n;;\n'],
)
def test_split_lists_read_the_same_however_they_were_saved(tmp_path, text):
    (path := tmp_path / "list.txt").write_bytes(text.encode())
    assert [fields for _, fields in read_rows(path)] == [["a/b.png", "a/c.png", "7"]]


def test_split_lists_download_once_and_only_with_the_right_checksum(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPTHJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("served", "source"):
        (tmp_path / name).mkdir()
    for name, content in (("good.txt", b"a/b"), ("bad.txt", b"a/c")):
        (tmp_path / "served" / name).write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, checksum = f"http://127.0.0.1:{server.server_port}", hashlib.sha256(b"a/b").hexdigest()
        locate = lambda name, split_dir=None: PublishedList(f"{url}/{name}", checksum, 3).locate(
            split_dir, tmp_path / "source"
        )
        try:
            assert locate("good.txt").read_bytes() == b"a/b"
            (tmp_path / "served/good.txt").unlink()
            assert locate("good.txt").read_bytes() == b"a/b"
            for name in ("bad.txt", "absent.txt"):
                with pytest.raises(InputError, match=r"(?s)cannot download.*--split-dir"):
                    locate(name)
            assert locate("bad.txt", tmp_path / "served").read_bytes() == b"a/c"
        finally:
            server.shutdown()
