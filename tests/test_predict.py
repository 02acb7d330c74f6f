import dataclasses
import json
import struct
import time
from unittest import mock

import av
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from flax import traverse_util
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import depthjax
from depthjax import InputError, images, pictures
from depthjax.data import prepared, streets
from depthjax.data.readers import synthetic
from depthjax.inference import fit_scale, internal_pictures, predict_files, serving
from depthjax.inference.outputs import Prediction
from depthjax.models.backbones.resnet import NORMS
from depthjax.ops import Camera
from depthjax.threads import ordered_map
from tests.helpers import png_size_only, record, save_image, scene, truncate

IMAGE = scene(source="synthetic:size=48x144").image


def with_exif(**tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    exif.get_ifd(ExifTags.IFD.Exif).update({getattr(ExifTags.Base, name): value for name, value in tags.items()})
    return exif


def read_ply(content):
    header, _, body = content.partition(b"end_header\n")
    points = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    assert f"element vertex {len(points)}\n".encode() in header
    return points


def test_all_formats_hold_the_same_metres(predict, model, tmp_path):
    predict(save_image(tmp_path / "a.png", IMAGE), "--focal-px", 90, "--format", "npy,png,preview,ply")
    depth, facts = np.load(tmp_path / "o/a.npy"), record(tmp_path / "o/a")
    assert (depth.dtype, depth.shape) == (np.float32, (48, 144))
    assert_array_equal(depth, model.predict(IMAGE, 90))
    assert_allclose(images.read_depth(tmp_path / "o/a.png", facts["png_scale"], bits=(16,)), depth, atol=0.51 / 256)
    assert (facts["units"], facts["focal_source"]) == ("metres", "focal_px")
    assert facts["intrinsics"] == {"fx": 90, "fy": 90, "cx": 71.5, "cy": 23.5}
    assert images.read_image(tmp_path / "o/a.preview.jpg").shape[0] > 48
    points = read_ply((tmp_path / "o/a.ply").read_bytes())
    column, row = np.round(points["xyz"][:, :2] / points["xyz"][:, 2:] * 90 + (71.5, 23.5)).astype(int).T
    assert len(points) > depth.size / 2
    assert_array_equal(points["xyz"][:, 2], depth[row, column])
    assert_array_equal(points["rgb"], IMAGE[row, column])


def test_the_cloud_drops_flying_pixels_and_unsupervised_rows_and_the_png_never_wraps(tmp_path):
    depth = np.tile(np.float32([1e-4] + [5] * 4 + [100] + [300] * 4), (10, 1))
    prediction = Prediction(IMAGE[:10, :10], depth, Camera.centred(100.0, 10, 10), "m", (1, 9), unsupervised_top=0.3)
    points = read_ply(prediction.encode("ply", 256))["xyz"]
    assert (len(points), set(points[:, 2])) == (7 * 5, {5, 300})
    (tmp_path / "d.png").write_bytes(prediction.encode("png", 256))
    assert images.read_depth(tmp_path / "d.png", 1)[0, [0, 1, 5, 9]].tolist() == [1, 1280, 25600, 65535]
    assert prediction.beyond_png(256) == 40


def test_a_cloud_of_synthetic_ground_is_flat_and_at_the_cameras_height():
    settings = synthetic.Settings()
    street = dataclasses.replace(streets.random_street(*settings.path("test", 0)), boxes=[])
    image, depth = streets.render(street, settings.camera, (96, 320))
    prediction = Prediction(image, np.where(depth > 0, depth, 1e3), settings.camera, "m", (1, 9), unsupervised_top=0.55)
    points = read_ply(prediction.encode("ply", 256))["xyz"]
    assert points[:, 2].max() > 40  # The ground is kept to about 29 camera heights.
    assert_allclose(street.cameras[0].inverse().apply(points[None])[0, :, 1], 0, atol=1e-3)


def test_training_records_the_rows_that_it_never_supervised(real_data):
    from depthjax.training.cost import plan_for

    plan = plan_for(
        depthjax.config.derive("v2depth_tiny", {"data.sources": (f"folder:{real_data / 'kitti_mini'}",)}), 1
    )
    assert 0.28 < plan.description.unsupervised_top < 0.4


@pytest.mark.parametrize("kind", ["L", "LA", "RGBA", "P", "CMYK", "I;16", "rotated"])
def test_any_kind_of_image_gives_what_plain_rgb_gives(model, tmp_path, kind):
    plain = Image.fromarray(IMAGE).convert("P" if kind == "P" else "L" if kind[0] in "LI" else "RGB")
    path, exif = tmp_path / ("a.tiff" if kind == "CMYK" else "a.png"), Image.Exif()
    if kind == "rotated":
        exif[ExifTags.Base.Orientation] = 6
        plain.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    else:
        (Image.fromarray(np.asarray(plain).astype(np.uint16) * 257) if kind == "I;16" else plain.convert(kind)).save(
            path
        )
    assert_array_equal(model.predict(path), model.predict(np.asarray(plain.convert("RGB"))))


def test_the_focal_length_comes_from_the_argument_then_exif_then_the_training_camera(model, tmp_path):
    sensor = {"FocalLength": 6.0, "FocalPlaneXResolution": 400.0, "FocalPlaneResolutionUnit": 3, "ExifImageWidth": 288}
    cases = [
        ({"FocalLengthIn35mmFilm": 26}, {"focal_px": 100}, 100, "focal_px"),
        ({"FocalLengthIn35mmFilm": 26}, {"fov_deg": 90}, 72, "fov_deg"),
        ({"FocalLengthIn35mmFilm": 26}, {}, 26 / 43.2666 * np.hypot(48, 144), "exif"),
        (sensor, {}, 120, "exif"),
        ({"FocalLength": 4.0, "FocalLengthIn35mmFilm": 0}, {}, 0.58 * 144, "training_fov"),
    ]
    for tags, options, focal, source in cases:
        path = save_image(tmp_path / "a.png", IMAGE, exif=with_exif(**tags))
        (outcome,) = predict_files(model, [path], tmp_path / "o", **options)
        assert (outcome.record["intrinsics"]["fx"], outcome.record["focal_source"]) == (
            pytest.approx(focal, 1e-5),
            source,
        )
        assert_allclose(np.load(tmp_path / "o/a.npy"), model.predict(IMAGE, 50) * focal / 50, rtol=1e-5)


def edited_photo(path, size, lens):
    """A camera's 160x120 photo with a focal length of 200 pixels, whose EXIF an editor has left as it was."""
    sensor = {"FocalLength": 5.0, "FocalPlaneXResolution": 40.0, "FocalPlaneResolutionUnit": 4}
    tags = sensor if lens == "sensor" else {"FocalLengthIn35mmFilm": 43}
    exif = with_exif(ExifImageWidth=160, ExifImageHeight=120, **tags)
    return save_image(path, np.asarray(Image.fromarray(IMAGE).resize(size)), exif=exif)


@pytest.mark.parametrize("lens", ["sensor", "equivalent"])
@pytest.mark.parametrize(
    ("size", "focal"),
    [
        *[(size, 200) for size in ((160, 120), (120, 160), (120, 120), (160, 90), (90, 160), (96, 120), (160, 140))],
        *[(size, 100) for size in ((80, 60), (60, 80), (80, 59))],
    ],
)
def test_cropping_one_side_keeps_the_focal_length_and_resizing_scales_it(model, tmp_path, lens, size, focal):
    (outcome,) = predict_files(model, edited_photo(tmp_path / "a.jpg", size, lens), tmp_path / "o", formats="npy")
    assert outcome.record["intrinsics"]["fx"] == pytest.approx(focal, 0.01)


def test_metres_are_not_guessed_for_a_photo_that_may_be_both_cropped_and_resized(model, predict, tmp_path):
    path = edited_photo(tmp_path / "a.jpg", (100, 100), "equivalent")
    with pytest.raises(InputError, match=r"a\.jpg: was cropped from 160x120 to 100x100"):
        model.predict(path)
    assert "a.jpg: was cropped" in predict(path, status=2)
    assert not (tmp_path / "o/a.npy").exists()
    assert_array_equal(model.predict(path, 90), model.predict(images.read_image(path), 90))
    predict(path, "--known", "50,80,7.5")
    assert np.load(tmp_path / "o/a.npy")[80, 50] == pytest.approx(7.5)
    relative = dataclasses.replace(model, description=dataclasses.replace(model.description, metric=False))
    assert predict_files(relative, path, tmp_path / "r")[0].record["units"] == "relative"
    assert_array_equal(relative.predict(path), np.load(tmp_path / "r/a.npy"))


@pytest.mark.parametrize("options", [{"focal_px": 4.2}, {"focal_px": np.nan}, {"fov_deg": 1.2}, {"fov_deg": 180}])
def test_implausible_cameras_are_refused(model, options):
    with pytest.raises(InputError, match="implausible"):
        model.predict(IMAGE, **options)


def test_known_depths_fix_the_scale(predict, tmp_path):
    predict(save_image(tmp_path / "a.png", IMAGE), "--known", "100,40,7.5")
    assert np.load(tmp_path / "o/a.npy")[40, 100] == pytest.approx(7.5)
    assert fit_scale(np.ones((2, 2)), [(0, 0, 2), (1, 0, 2), (1, 1, 90)]) == pytest.approx(2)
    assert "is not a column, row and depth" in predict(tmp_path / "a.png", "--known", "40,100,7.5", status=2)


def test_resolution_does_not_change_the_depth_or_compile_again(model, caplog):
    small = model.predict(IMAGE, fov_deg=80)
    with jax.log_compiles():
        large = model.predict(IMAGE.repeat(3, 0).repeat(3, 1), fov_deg=80)
        for size in ((41, 139), (48, 20), (3, 144), (1, 1)):
            assert model.predict(IMAGE[: size[0], : size[1]]).shape == size
    assert "Compiling" not in caplog.text
    assert_allclose(large[1::3, 1::3], small, rtol=0.03)


def test_batches_lists_and_the_pure_function_agree(model):
    batch, focals = np.stack([IMAGE, IMAGE[:, ::-1]])[:, :37], np.float32([80, 120])
    singly = [model.predict(image, focal) for image, focal in zip(batch, focals, strict=True)]
    assert_array_equal(model.predict(batch, focals), singly)
    assert_array_equal(model.predict(list(batch), focals), singly)
    assert_allclose(jax.jit(jax.vmap(model.function, (None, 0, 0)))(model.variables, batch, focals), singly, rtol=1e-4)
    loss = lambda image, focal: jnp.log(model.function(model.variables, image, focal)).mean()
    by_image, by_focal = jax.jit(jax.grad(loss, (0, 1)))(batch[0].astype(np.float32), 80.0)
    assert by_focal == pytest.approx(1 / 80, rel=1e-4)
    assert 0 < np.abs(by_image).max() < np.inf
    with pytest.raises(InputError, match="should be uint8"):
        model.predict(IMAGE / 255)


def test_a_batch_on_the_device_gives_what_predict_gives(model):
    batch = np.stack([IMAGE, IMAGE[:, ::-1]])[:, :, :100].repeat(2, 1).repeat(2, 2)
    for options in ({}, {"fov_deg": 70}, {"focal_px": jnp.array([150.0, 200.0])}):
        depth = model.predict_on_device(jnp.asarray(batch), **options)
        assert isinstance(depth, jax.Array)
        assert_allclose(depth, model.predict(batch, **options), rtol=1e-4)
    for wrong in (batch / 255, batch[0], batch[:0], batch[..., :1], list(batch)):
        with pytest.raises(InputError, match="should be a uint8 array"):
            model.predict_on_device(wrong)
    for options, message in (({"focal_px": 4.2}, "implausible"), ({"focal_px": [150]}, "2 images and 1 focal")):
        with pytest.raises(InputError, match=message):
            model.predict_on_device(batch, **options)


def test_a_stream_may_reuse_its_buffer_at_once(model):
    frames = [np.full((4, 320, 960, 3), value, np.uint8) for value in (0, 120, 250)]
    expected = [np.asarray(model.predict_on_device(frame)) for frame in frames]
    # On CPU, JAX shares the memory of an array that is aligned to 64 bytes.
    memory = np.empty(frames[0].size + 64, np.uint8)
    buffer, found = memory[-memory.ctypes.data % 64 :][: frames[0].size].reshape(frames[0].shape), []
    for frame in frames:
        buffer[...] = frame
        found.append(model.predict_on_device(buffer))
        buffer[...] = 60
    assert_array_equal(found, expected)


def test_an_array_that_is_replaced_among_the_variables_is_used(runs):
    half = depthjax.load(runs("V2Depth"), dtype="bfloat16")
    before = half.predict(IMAGE)
    half.variables["params"] = jax.tree.map(lambda x: x / 2, half.variables["params"])
    assert_array_equal(half.predict(IMAGE), dataclasses.replace(half).predict(IMAGE))
    assert np.abs(half.predict(IMAGE) / before - 1).max() > 0.01


def test_threads_prepare_the_weights_once(model, monkeypatch):
    calls = []
    monkeypatch.setattr("depthjax.inference.model.served", lambda *_: calls.append(time.sleep(0.05)))
    fresh = dataclasses.replace(model)
    list(ordered_map(lambda _: fresh.served_weights, range(4), 4))
    assert len(calls) == 1


def test_heat_spans_its_palette_and_depth_is_black_without_a_measurement():
    values = np.float32([[-np.inf, 1, 2, 2.5, 3, np.inf, np.nan]])
    expected = matplotlib.colormaps["inferno"]([[0, 0, 127, 191, 255, 255, 0]], bytes=True)[..., :3]
    assert_array_equal(pictures.heat(values, 1, 3), expected)
    expected = matplotlib.colormaps["turbo_r"]([[0, 127, 255]], bytes=True)[..., :3]
    picture = pictures.depth_picture(np.float32([[1, 10, 200, 0, np.nan]]), (2, 50))
    assert_array_equal(picture, np.pad(expected, [(0, 0), (0, 2), (0, 0)]))


def test_bad_files_are_named_and_the_rest_finish(predict, tmp_path):
    folder = save_image(tmp_path / "in/good.JPG", IMAGE).parent
    truncate(save_image(folder / "cut.jpg", IMAGE))
    for name in ("text.png", "._good.JPG", "notes.txt", "broken.mp4"):
        (folder / name).write_text("junk")
    png_size_only(folder / "huge.png", 9000, 9000)
    png_size_only(folder / "vast.png", 90000, 90000)
    printed = predict(folder, tmp_path / "absent.png", status=2)
    for message in (
        "cut.jpg: cannot",
        "text.png: is not",
        "huge.png: is 9000x9000",
        "vast.png: is too",
        "broken.mp4: is not",
    ):
        assert message in printed
    assert "1 of 7" in printed
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["good.json", "good.npy", "good.preview.jpg"]


def test_outputs_overwrite_nothing_but_their_own_earlier_versions(model, tmp_path):
    inputs = [
        save_image(tmp_path / name, np.roll(IMAGE, 9 * i, 1)) for i, name in enumerate(("a.png", "x/a.bmp", "y/A.png"))
    ]
    (tmp_path / "a-3.npy").write_text("someone else's")
    original = inputs[0].read_bytes()
    stems = lambda paths: [
        outcome.stem for outcome in predict_files(model, paths, tmp_path, formats=("npy", "png", "preview"))
    ]
    assert stems(inputs[:2]) == ["a-2", "a-4"]
    assert stems(inputs[2:]) == ["A-5"]
    assert stems([tmp_path, *inputs[:0:-1]]) == ["a-2", "A-5", "a-4"]
    for path, stem in zip(inputs, ("a-2", "a-4", "A-5"), strict=True):
        assert_array_equal(np.load(tmp_path / f"{stem}.npy"), model.predict(path))
    assert (inputs[0].read_bytes(), (tmp_path / "a-3.npy").read_text()) == (original, "someone else's")


def test_a_name_may_be_as_long_as_its_outputs_allow(model, tmp_path):
    photo = save_image(tmp_path / f"{'a' * 250}.png", IMAGE)
    assert [predict_files(model, photo, tmp_path, formats="npy")[0].stem for _ in range(2)] == [photo.stem] * 2


def test_a_home_directory_written_as_a_tilde_is_protected_like_any_other(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    original = save_image(tmp_path / "photos/a.png", IMAGE).read_bytes()
    assert [outcome.stem for outcome in predict_files(model, "~/photos", "~/photos", formats="png")] == ["a-2"]
    assert (tmp_path / "photos/a.png").read_bytes() == original
    assert_array_equal(model.predict("~/photos/a.png"), model.predict(IMAGE))
    assert not (tmp_path / "~").exists()
    with pytest.raises(InputError, match="local path"):
        predict_files(model, "~/photos", "gs://bucket/depth")


def test_a_file_that_takes_an_outputs_name_is_the_users(model, tmp_path):
    stems = lambda source: [outcome.stem for outcome in predict_files(model, source, tmp_path, formats="png")]
    photo = save_image(tmp_path / "a.jpg", IMAGE)
    assert stems(photo) == stems(tmp_path) == ["a"]
    (tmp_path / "a.png").unlink()
    assert stems(photo) == ["a"]
    original = save_image(tmp_path / "a.png", IMAGE).read_bytes()
    assert stems(photo) == ["a-2"]
    assert stems(tmp_path) == ["a-2", "a-3"]
    assert (tmp_path / "a.png").read_bytes() == original


def test_a_record_describes_only_what_its_prediction_wrote(predict, tmp_path):
    photo = save_image(tmp_path / "a.png", IMAGE)
    predict(photo, "--fov-deg", 80, "--format", "npy,png")
    assert "earlier prediction, and not described by the new records: a.png" in predict(photo, "--format", "npy")
    assert [record(tmp_path / "o/a")[key] for key in ("outputs", "earlier_outputs")] == [["a.npy"], ["a.png"]]
    # Releases before 0.4.0 wrote neither key.
    facts = {key: value for key, value in record(tmp_path / "o/a").items() if key not in ("sha256", "earlier_outputs")}
    (tmp_path / "o/a.json").write_text(json.dumps(facts | {"outputs": ["a.npy", "a.png"]}))
    predict(photo, "--format", "npy,png")
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["a.json", "a.npy", "a.png"]


@pytest.mark.parametrize("copied", [False, True])
def test_a_record_without_digests_does_not_cover_a_later_file(model, tmp_path, monkeypatch, copied):
    photo = save_image(tmp_path / "a.jpg", IMAGE)
    (outcome,) = predict_files(model, photo, tmp_path, formats="png")
    (tmp_path / "a.json").write_text(json.dumps({k: v for k, v in outcome.record.items() if k != "sha256"}))
    monkeypatch.setattr("depthjax.storage.records._SAME_PREDICTION_S", 0)
    time.sleep(0.02)  # File times have a coarse clock.
    original = save_image(tmp_path / "a.png", IMAGE).read_bytes()
    if copied:
        (tmp_path / "a.json").chmod(0o644)  # Like a copy, this renews the time of change alone.
    assert [predict_files(model, photo, tmp_path, formats=kind)[0].stem for kind in ("npy", "png")] == ["a", "a-2"]
    assert (tmp_path / "a.png").read_bytes() == original


def test_an_output_that_cannot_be_made_is_named_and_the_rest_finish(predict, tmp_path):
    wide = save_image(tmp_path / "in/a.png", np.zeros((1, 66000, 3), np.uint8))
    save_image(tmp_path / "in/b.png", IMAGE)
    (tmp_path / "in/c.HEIC").write_text("a phone's photo")
    printed = predict(wide.parent, status=2)
    assert "a.png: a preview can be at most" in printed
    assert "c.HEIC cannot be read" in printed
    assert sorted(path.name for path in (tmp_path / "o").iterdir()) == ["b.json", "b.npy", "b.preview.jpg"]


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_a_turned_uncompressed_tiff_is_upright(tmp_path, mode):
    plain, exif = Image.fromarray(IMAGE).convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.tif", exif=exif)
    assert_array_equal(images.read_image(tmp_path / "a.tif"), plain.convert("RGB"))


def test_mistakes_in_python_get_a_message(model, tmp_path):
    twelve_bits = IMAGE[..., 0].astype(np.uint16) * 16
    with Image.open(truncate(save_image(tmp_path / "cut.png", IMAGE))) as cut:
        for image, options, message in (
            (save_image(tmp_path / "dark.png", twelve_bits), {}, "dark.png: .* range unknown"),
            (twelve_bits, {}, "range unknown"),
            (cut, {}, "cannot read the image"),
            ([IMAGE, IMAGE], {"fov_deg": [60, 70]}, "plain number"),
            (IMAGE, {"focal_px": np.array([90.0])}, "plain number"),
        ):
            with pytest.raises(InputError, match=message):
                model.predict(image, **options)


def test_pictures_of_the_internals(model, runs):
    example = scene()
    drawn = [internal_pictures(model, example.image, example.camera, example.view, pixel=p) for p in ((5, 5), (90, 30))]
    assert set(drawn[0]) == {"features", "simulated_depth", "cost_maps", "iterations", "attention"}
    assert [name for name in drawn[0] if (drawn[0][name] != drawn[1][name]).any()] == ["attention"]
    assert drawn[0]["features"].shape == (160, 3 * 480 + 4, 3)
    assert set(internal_pictures(depthjax.load(runs("PMPNet")), example.image)) == {"movements", "window"}


def test_iterations_are_chosen_at_prediction_and_kept_by_an_export(cli, runs, model, tmp_path):
    photo = save_image(tmp_path / "a.png", scene().image)
    cli("predict", "--model", runs("V2Depth"), photo, "--out", tmp_path / "out", "--iterations", 0)
    cli("export", "--model", runs("V2Depth"), "--format", "safetensors", "--out", tmp_path / "m", "--iterations", 0)
    initial = depthjax.load(tmp_path / "m").predict(photo)
    assert_allclose(np.load(tmp_path / "out/a.npy"), initial, rtol=1e-6)
    assert np.abs(initial / model.predict(photo) - 1).max() > 1e-3
    assert_allclose(depthjax.load(tmp_path / "m", iterations=2).predict(photo), model.predict(photo), rtol=1e-5)
    for name, count, message in (("V2Depth", -1, "from 0 to 64"), ("PMPNet", 1, "no refiner")):
        assert message in cli(
            "predict", "--model", runs(name), photo, "--out", tmp_path, "--iterations", count, status=2
        )


@pytest.mark.parametrize("name", ["V2Depth", "PMPNet"])
def test_preparing_weights_once_changes_no_prediction(runs, name):
    exact, half, example = depthjax.load(runs(name)), depthjax.load(runs(name), dtype="bfloat16"), scene()
    inputs, _ = exact.network_inputs(example.image, example.camera)
    depth = lambda model, weights: serving.network(model.module)(weights, *inputs)[0][0]
    plain, folded = depth(exact, exact.variables), serving.folded(exact.variables)
    assert not any(path[-2] in NORMS.values() for path in folded if len(path) > 1)
    assert_allclose(depth(exact, {"params": traverse_util.unflatten_dict(folded)}), plain, rtol=1e-4)
    jax.eval_shape(half.predict_on_device, example.image[None])  # The first use is traced.
    rounded = half.network_maps(example.image, example.camera)[0]
    assert 0 < np.abs(rounded / plain - 1).mean() < 0.01
    # XLA may skip a rounding that happens inside the program.
    assert_allclose(rounded, depth(half, half.variables), rtol=0.02)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.served_weights)} == {"bfloat16", "float32"}
    for_gpu = serving.served(half.module, half.variables, "gpu")
    assert "ohwi_kernel" in {path[-1] for path in traverse_util.flatten_dict(for_gpu)}
    assert_allclose(depth(half, for_gpu), rounded, rtol=1e-6)
    framed = serving.framed_network(half.module, half.description.framing)
    on_device = framed(for_gpu, example.image[None], np.float32([example.camera.fx]))[0][0]
    assert_allclose(on_device, half.predict(example.image, example.camera.fx), rtol=0.02)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.variables)} == {"float32"}


def test_one_lazy_pillow_image_can_be_given_several_times(model, tmp_path):
    path = save_image(tmp_path / "a.png", np.tile(IMAGE, (8, 8, 1)))
    for _ in range(3):
        with Image.open(path) as image:
            assert_array_equal(model.predict([image] * 4, 700), [model.predict(path, 700)] * 4)


def test_a_photo_that_lost_its_recorded_size_gives_metres_only_if_it_cannot_have_shrunk(model, tmp_path):
    exif = with_exif(FocalLength=24.0, FocalPlaneXResolution=4.0, FocalPlaneResolutionUnit=4)  # 36 mm has 144 pixels.
    assert_array_equal(model.predict(save_image(tmp_path / "a.png", IMAGE, exif=exif)), model.predict(IMAGE, 96))
    with pytest.raises(InputError, match=r"b\.png: has lost the size that its camera recorded"):
        model.predict(save_image(tmp_path / "b.png", IMAGE[::2, ::2], exif=exif))


def deep_png(path, values):
    codec = av.CodecContext.create("png", "w")
    (codec.height, codec.width), codec.pix_fmt = values.shape[:2], "rgb48be"
    path.write_bytes(b"".join(map(bytes, codec.encode(av.VideoFrame.from_ndarray(values, "rgb48le")))))
    return path


@pytest.mark.parametrize("factor", [1, 16])
def test_a_sensors_few_bits_in_a_16_bit_colour_file_are_refused_unless_it_was_prepared(tmp_path, factor):
    path = deep_png(tmp_path / "a.png", IMAGE.astype(np.uint16) * factor)
    with pytest.raises(InputError, match=r"a\.png: cannot read the image: it is black, or stays below about 4096"):
        images.read_image(path)
    (tmp_path / "a.ppm").write_bytes(b"P6 144 48 65535\n" + (IMAGE.astype(np.uint16) * factor).astype(">u2").tobytes())
    with pytest.raises(InputError, match="below about 4096"):
        images.read_image(tmp_path / "a.ppm")
    entry = {"name": "a", "scene": "", "camera": [1] * 4, "truths": [], "views": {}, "metric": True}
    stored = prepared._frame(entry, tmp_path, lambda: {"image": path.read_bytes()})
    assert_array_equal(stored.image.load(), IMAGE // (256 / factor))
    assert_array_equal(images.read_image(deep_png(path, IMAGE.astype(np.uint16) * 257)), IMAGE)
    assert_array_equal(images.read_image(save_image(path, IMAGE // 32)), IMAGE // 32)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_whose_zero_is_white_is_no_negative(tmp_path, dtype):
    values = IMAGE[..., 0].astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    Image.fromarray(values).save(path := tmp_path / "a.tif")
    entry = lambda value: struct.pack("<HHIH", ExifTags.Base.PhotometricInterpretation, 3, 1, value)
    path.write_bytes(path.read_bytes().replace(entry(1), entry(0)))
    assert_array_equal(images.read_image(path)[..., 0], 255 - IMAGE[..., 0])


@pytest.mark.parametrize("error", [RuntimeError, IndexError, struct.error])
def test_whatever_a_decoder_raises_names_the_file(tmp_path, monkeypatch, error):
    path = save_image(tmp_path / "a.png", IMAGE)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", mock.Mock(side_effect=error("no")))
    with pytest.raises(InputError, match=r"a\.png: cannot read the image: no"):
        images.read_image(path)


def test_threads_keep_the_callers_device_and_precision():
    def settings(_):
        return jnp.zeros(1).device, jax.config.jax_default_matmul_precision

    with jax.default_device(jax.devices()[2]), jax.default_matmul_precision("highest"):
        assert list(ordered_map(settings, range(3))) == [(jax.devices()[2], "highest")] * 3
    assert list(ordered_map(settings, range(1))) == [(jax.devices()[0], None)]


def test_served_weights_stay_on_the_devices_that_hold_the_variables(model):
    half, mesh = model.module.clone(dtype=jnp.bfloat16), jax.make_mesh((4,), ("batch",))
    for place, expected in ((jax.devices()[2], jax.devices()[2:3]), (jax.NamedSharding(mesh, jax.P()), jax.devices())):
        leaves = jax.tree.leaves(serving.served(half, jax.device_put(model.variables, place)))
        assert all(leaf.committed and leaf.devices() == set(expected) for leaf in leaves)
    assert not any(leaf.committed for leaf in jax.tree.leaves(serving.served(half, model.variables)))


def test_a_batch_over_an_explicit_mesh_stays_sharded_and_gives_the_same_depth(model):
    batch = np.stack([np.roll(IMAGE, 20 * index, 1) for index in range(4)])
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",)), jax.P("batch"))
    depth = model.predict_on_device(jax.device_put(batch, sharding), [80, 90, 100, 110])
    assert depth.sharding.is_equivalent_to(sharding, 3)
    assert_allclose(depth, model.predict(batch, [80, 90, 100, 110]), rtol=1e-4)


def test_the_pure_function_takes_another_librarys_array(model):
    class Tensor:
        ndim, __array__ = 4, lambda *_, **__: IMAGE[None]

    assert jax.eval_shape(lambda: model.function(model.variables, Tensor(), 90.0)).shape == (1, 48, 144)
