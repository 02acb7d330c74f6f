import dataclasses
import itertools
import struct
import types
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from numpy.testing import assert_allclose, assert_array_equal

from depthjax import InputError, images, pictures
from depthjax.evaluation import evaluate
from depthjax.inference import predict_files, video
from tests.helpers import record, save_image, scene, truncate

IMAGE = scene(source="synthetic:size=48x144").image
FRAMES = [np.roll(IMAGE, 7 * index, 1) // (index % 3 + 1) for index in range(20)]


def write_video(path, frames, *, tenths=None, sound_s=0, coding=(("qp", "0"),), **display):
    options = {"movflags": "faststart"} if path.suffix.lower() in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, dict(coding))
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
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


def test_a_relative_models_frames_are_not_scored_as_metres(model, tmp_path):
    relative = dataclasses.replace(model, description=dataclasses.replace(model.description, metric=False))
    for name, one in (("metres", model), ("relative", relative)):
        predict_files(one, write_video(tmp_path / "a.mp4", FRAMES[:2]), tmp_path / name, formats="npy")
    score = lambda name: evaluate(tmp_path / name / "a.frames", truth=tmp_path / "metres/a.frames")
    assert score("metres").metrics["abs_rel"] == 0
    with pytest.raises(InputError, match=r"000000\.npy: comes from a model trained on depth of unknown scale"):
        score("relative")
    (tmp_path / "link").symlink_to(tmp_path / "relative/a.frames")
    with pytest.raises(InputError, match="unknown scale"):
        evaluate(tmp_path / "link", truth=tmp_path / "metres/a.frames")
    predict_files(model, tmp_path / "a.mp4", tmp_path / "relative", formats="png")
    assert score("relative").metrics["abs_rel"] < 1e-3  # The later PNGs.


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


def read(path):
    reader = video.Reader(path)
    return len(list(reader)), reader.fault


def test_an_edit_list_is_no_truncation_and_one_lost_frame_is(tmp_path):
    content = bytearray(write_video(tmp_path / "a.mp4", FRAMES, coding={"g": "4"}).read_bytes())
    with av.open(str(tmp_path / "a.mp4")) as container:
        (tmp_path / "cut.mp4").write_bytes(content[: max(packet.pos or 0 for packet in container.demux())])
    assert read(tmp_path / "cut.mp4") == (19, "is truncated: it has 19 of 20 frames")
    struct.pack_into(">I", content, content.index(b"elst") + 12, 500)  # The one edit's length, in milliseconds.
    (tmp_path / "a.mp4").write_bytes(content)
    assert read(tmp_path / "a.mp4") == (5, "")


def test_a_long_packet_of_another_stream_does_not_hide_a_truncation(tmp_path):
    path = write_video(tmp_path / "a.mkv", FRAMES, sound_s=2)
    with av.open(str(path)) as container:
        positions = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: positions[11]])
    assert read(path) == (10, "is truncated: it has 1.0 of 2.0 seconds")


def test_reordered_frames_in_avi_are_evenly_timed(tmp_path):
    reader = video.Reader(write_video(tmp_path / "a.avi", FRAMES, coding={"x264-params": "b-adapt=0:scenecut=0"}))
    assert len(list(reader)) == 20
    assert_allclose(reader.times, np.arange(20) / 10, atol=1e-6)


def test_a_stream_whose_size_changes_keeps_its_first(tmp_path):
    parts = (write_video(tmp_path / "a.mts", [f[::step, ::step] for f in FRAMES], coding={}) for step in (1, 2))
    (tmp_path / "joined.mts").write_bytes(b"".join(part.read_bytes() for part in parts))
    shapes = [frame.shape for frame in video.Reader(tmp_path / "joined.mts")]
    assert (len(shapes), len(set(shapes))) == (40, 1)


def test_every_frame_arrives_when_pyav_fails_to_flush(tmp_path):
    reader = video.Reader(write_video(tmp_path / "a.mts", FRAMES, coding={}))
    container = reader._container

    def demux():
        yield from (packet for packet in container.demux() if packet.size)
        raise IndexError

    reader._container = types.SimpleNamespace(demux=demux, format=container.format)
    assert (len(list(reader)), reader.fault) == (20, "")


def test_only_a_videos_own_unchanged_frames_are_replaced(model, tmp_path):
    def run(*others, formats="png"):
        return predict_files(model, [tmp_path / "a.mp4", *others], tmp_path / "o", formats=formats)[-1]

    folder = tmp_path / "o/a.frames"
    write_video(tmp_path / "a.mp4", FRAMES[:3])
    run(formats="npy,png")
    (folder / "notes.txt").write_text("mine")
    write_video(tmp_path / "a.mp4", FRAMES[:2])
    assert run().record["earlier_outputs"] == ["a.frames/*.npy"]
    assert [path.name for path in sorted(folder.glob("*[gt]"))] == ["000000.png", "000001.png", "notes.txt"]
    assert len(list(folder.glob("*.npy"))) == 3
    assert run(folder / "000001.png").stem == "a-2"
    mine = [save_image(tmp_path / f"o/a-2.frames/{name}.png", IMAGE) for name in ("000001", "202601")]
    original = mine[0].read_bytes()
    assert run().stem == run().stem == "a-3"
    assert [path.read_bytes() for path in mine] == [original] * 2


def test_a_file_that_appears_during_a_prediction_is_kept_and_so_are_the_outputs(model, tmp_path, monkeypatch):
    def frames_then_save(self):
        yield from frames(self)
        save_image(tmp_path / "o/a.frames/000001.png", IMAGE)

    frames = video.Reader.__iter__
    monkeypatch.setattr(video.Reader, "__iter__", frames_then_save)
    (outcome,) = predict_files(model, write_video(tmp_path / "a.mp4", FRAMES[:3]), tmp_path / "o", formats="png")
    (staged,) = (tmp_path / "o").glob("*.partial")
    assert f"000001.png changed meanwhile, so its new outputs are in {staged}" in outcome.error
    assert len(list(staged.glob("a.frames/*.png"))) == 3
    assert_array_equal(images.read_image(tmp_path / "o/a.frames/000001.png"), IMAGE)


def test_an_avi_of_unstated_length_is_whole_and_an_unknown_codec_is_named(tmp_path):
    content = bytearray(write_video(tmp_path / "a.avi", FRAMES).read_bytes())
    struct.pack_into("<I", content, content.index(b"strh") + 40, 2**30)
    (tmp_path / "a.avi").write_bytes(content)
    assert read(tmp_path / "a.avi") == (20, "")
    (tmp_path / "a.avi").write_bytes(content.replace(b"H264", b"ZZZZ"))
    with pytest.raises(InputError, match=r"a\.avi: has no video stream in a codec"):
        read(tmp_path / "a.avi")


def test_a_stopped_video_leaves_the_earlier_outputs_as_they_were(model, tmp_path, monkeypatch):
    def frames_then_stop(self):
        yield from itertools.islice(frames(self), 12)
        raise KeyboardInterrupt

    contents = lambda: {path: path.is_file() and path.read_bytes() for path in (tmp_path / "o").rglob("*")}
    predict_files(model, write_video(tmp_path / "a.mp4", FRAMES), tmp_path / "o")
    before, frames = contents(), video.Reader.__iter__
    monkeypatch.setattr(video.Reader, "__iter__", frames_then_stop)
    with pytest.raises(KeyboardInterrupt):
        predict_files(model, tmp_path / "a.mp4", tmp_path / "o", fov_deg=50)
    assert contents() == before


def test_a_folders_videos_are_read_or_named(predict, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_video(folder / "a.mts", FRAMES[:3], coding={}).rename(folder / "a.ts")
    write_video(folder / "b.3gp", FRAMES[:3])
    (folder / "c.wmv").touch()
    assert "c.wmv cannot be read in that format; convert to MP4" in predict(folder)
    assert [record(tmp_path / "o" / stem)["frames"] for stem in "ab"] == [3, 3]


def overwrite_packet(path, index, part, byte):
    with av.open(str(path)) as container:
        packet = [bytes(packet) for packet in container.demux()][index]
    content = bytearray(path.read_bytes())
    start, stop = (content.index(packet) + round(share * len(packet)) for share in part)
    content[start:stop] = bytes([byte]) * (stop - start)
    path.write_bytes(content)
    return path


def test_damage_that_the_decoder_conceals_is_named(predict, tmp_path):
    path = overwrite_packet(write_video(tmp_path / "a.mp4", FRAMES, coding={"g": "1"}), 7, (0.6, 0.8), 0)
    assert "a.mp4: is damaged from about frame 7: the decoder had to guess" in predict(path, status=2)
    assert record(tmp_path / "o/a")["frames"] == 20


def test_a_packet_that_cannot_be_decoded_loses_no_other_frame(tmp_path):
    whole = list(video.Reader(path := write_video(tmp_path / "a.mp4", FRAMES, coding={"g": "1"})))
    reader = video.Reader(overwrite_packet(path, 3, (0, 1), 255))
    assert_array_equal(list(reader), whole[:3] + whole[4:])
    assert reader.fault.startswith("is damaged from about frame 3")
    assert_allclose(reader.times[2:4], [0.2, 0.4])


@pytest.mark.parametrize("ending", ["mkv", "mp4"])
def test_a_cover_picture_is_not_the_video(tmp_path, ending):
    with av.open(str(path := tmp_path / f"a.{ending}"), "w") as container:
        cover = container.add_stream("mjpeg", 10, width=144, height=48, pix_fmt="yuvj420p")
        if ending == "mkv":
            main = container.add_stream("libx264", 10, width=144, height=48)
            main.disposition, contents = Disposition.default, FRAMES[:5]
            frames = [av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in contents]
        else:
            main, cover.disposition = container.add_stream("aac", 8000, layout="mono"), Disposition.attached_pic
            frames = [av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")]
            frames[0].sample_rate = 8000
        for stream, own in ((cover, [av.VideoFrame.from_ndarray(IMAGE, "rgb24")]), (main, frames)):
            for frame in (*own, None):
                container.mux(stream.encode(frame))
    if ending == "mkv":
        assert read(path) == (5, "")
    else:
        with pytest.raises(InputError, match="has no video stream"):
            read(path)


def perceptual_quantiser(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hybrid_log_gamma(nits):
    light = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000 + 1e-9)[..., None] ** (1 / 1.2 - 1)
    high = 0.17883277 * np.log(12 * np.maximum(light, 1 / 12) - 0.28466892) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), high)


@pytest.mark.parametrize(("transfer", "primaries", "curve"), [(16, 9, perceptual_quantiser), (18, 2, hybrid_log_gamma)])
def test_hdr_video_gives_the_pixels_of_its_standard_version(tmp_path, transfer, primaries, curve):
    # By ITU-R BT.2087 for the primaries, BT.2408 for white at 203 nits, and BT.2100 for the curves.
    to_wide = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    signal = np.round(65535 * curve(203 * (IMAGE / 255) ** 2.4 @ to_wide.T)).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(signal, "rgb48le")
    frame = frame.reformat(format="yuv444p10le", dst_colorspace=9, dst_color_range=1)
    frame.color_trc, frame.color_primaries = transfer, primaries
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"}, width=144, height=48, pix_fmt=frame.format.name)
        for name in ("colorspace", "color_range", "color_trc", "color_primaries"):
            setattr(stream.codec_context, name, getattr(frame, name))
        container.mux([*stream.encode(frame), *stream.encode()])
    (found,) = video.Reader(tmp_path / "a.mov")
    assert np.abs(found.astype(int) - IMAGE).mean() < 1.5


def test_packets_lost_from_a_transport_stream_are_named_and_a_joint_is_not(tmp_path):
    content = write_video(path := tmp_path / "a.ts", FRAMES, coding={}).read_bytes()
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(content + write_video(path, FRAMES[:7], coding={}).read_bytes() * 2)
    assert read(path) == (34, "")
    path.write_bytes(content[: starts[9]] + content[starts[10] :])
    count, fault = read(path)
    assert count < 20
    assert "some of its data is missing" in fault


def test_colours_that_cannot_be_converted_name_the_file(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:1], coding={"x264-params": "colormatrix=ICtCp"})
    with pytest.raises(InputError, match=r"a\.mp4: FFmpeg cannot convert its colours"):
        read(path)
