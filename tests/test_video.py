from fractions import Fraction

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from depthjax import InputError, pictures
from depthjax.inference import video
from tests.helpers import record, scene, truncate

IMAGE = scene(source="synthetic:size=48x144").image
FRAMES = [np.roll(IMAGE, 7 * index, 1) // (index % 3 + 1) for index in range(20)]


def write_video(path, frames, *, tenths=None, sound_s=0, **display):
    options = {"movflags": "faststart"} if path.suffix.lower() in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.set_display_rotation(display.pop("rotation", 0), **display)
        sound = sound_s and container.add_stream("pcm_s16le", 8000, layout="mono")
        for pixels, time in zip(frames, tenths or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_s), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence))
    return path


def test_video_gives_each_frames_depth_in_one_colour_range(predict, model, tmp_path):
    path = write_video(tmp_path / "drive.MP4", [np.roll(IMAGE, 20 * i, 1) // (i + 1) for i in range(5)])
    predict(path, "--fov-deg", 80)
    facts, previews = record(tmp_path / "o/drive"), list(video.Reader(tmp_path / "o/drive.preview.mp4"))
    assert facts["frames"] == len(previews) == 5
    for index, frame in enumerate(video.Reader(path)):
        depth = np.load(tmp_path / f"o/drive.frames/{index:06d}.npy")
        assert_array_equal(depth, model.predict(frame, fov_deg=80))
        colours = pictures.depth_picture(depth, facts["preview_range"])
        assert np.abs(previews[index][:48].astype(int) - colours).mean() < 10
    assert "drive.MP4: is" in predict(truncate(path), status=2)


def test_video_is_turned_upright_and_playlists_are_not_followed(tmp_path):
    (frame,) = video.Reader(write_video(tmp_path / "phone.mov", [np.rot90(IMAGE)], rotation=-90))
    assert np.abs(frame.astype(int) - IMAGE).mean() < 6
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile phone.mov\n")
    with pytest.raises(InputError, match="not a readable video"):
        video.Reader(tmp_path / "list.mp4")


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", [None, "hflip", "vflip"])
def test_every_display_matrix_is_followed(tmp_path, rotation, flip):
    # PyAV documents a counter-clockwise turn, and then the flips.
    shown = np.rot90(IMAGE, rotation // 90)[:: -1 if flip == "vflip" else 1, :: -1 if flip == "hflip" else 1]
    (frame,) = video.Reader(
        write_video(tmp_path / "a.mp4", [IMAGE], rotation=rotation, **({flip: True} if flip else {}))
    )
    assert np.abs(frame.astype(int) - shown).mean() < 6


@pytest.mark.parametrize(("ending", "sound_s"), [("mp4", 0), ("mkv", 0), ("mkv", 3), ("avi", 0)])
def test_a_truncated_video_is_named_and_gives_the_frames_that_it_has(predict, tmp_path, ending, sound_s):
    path = write_video(tmp_path / f"a.{ending}", FRAMES, sound_s=sound_s)
    predict(path)
    assert record(tmp_path / "o/a")["frames"] == 20
    assert f"a.{ending}: is " in predict(truncate(path), status=2)
    count, previews = record(tmp_path / "o/a")["frames"], list(video.Reader(tmp_path / "o/a.preview.mp4"))
    assert 0 < count == len(previews) == len(list((tmp_path / "o/a.frames").iterdir())) < 20


def test_uneven_frame_times_are_recorded_and_kept_by_the_preview(predict, tmp_path):
    predict(write_video(tmp_path / "a.mkv", FRAMES[:5], tenths=[3, 4, 5, 25, 27]))
    reader = video.Reader(tmp_path / "o/a.preview.mp4")
    assert len(list(reader)) == 5
    for times in (record(tmp_path / "o/a")["frame_times_s"], reader.times):
        assert_allclose(times, [0, 0.1, 0.2, 2.2, 2.4], atol=1e-4)


def test_a_preview_that_fails_leaves_the_earlier_one(tmp_path):
    def write_then_fail():
        with video.writer(tmp_path / "a.mp4", Fraction(10)) as append:
            append(IMAGE, 0)
            raise OSError(28, "No space left on device")

    original = write_video(tmp_path / "a.mp4", FRAMES).read_bytes()
    with pytest.raises(InputError, match=r"a\.mp4: cannot write: No space"):
        write_then_fail()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original]
