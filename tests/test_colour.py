"""Embedded profiles, against colorimetry done by hand."""

import io
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

from depthjax import images
from depthjax.data import load_example, open_dataset
from depthjax.inference.model import decode
from depthjax.training.cost import plan_for
from tests.helpers import micro, write_folder

D50 = 0.9642, 1.0, 0.8249
# Each primary's XYZ under D50, as a column.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])
GAMMA = 1.75
PIXELS = np.random.default_rng(0).integers(64, 240, (6, 9, 3), np.uint8)


def profile(space):
    """A version 2 profile with `GAMMA`: grey, or with ProPhoto's primaries."""
    xyz = lambda values: struct.pack(">4s4x3i", b"XYZ ", *(round(value * 2**16) for value in values))
    curve = struct.pack(">4s4xIH2x", b"curv", 1, round(GAMMA * 256))
    tags = {"wtpt": xyz(D50), "kTRC": curve} if space == "GRAY" else {"wtpt": xyz(D50)}
    if space != "GRAY":
        for name, primary in zip("rgb", PROPHOTO.T, strict=True):
            tags |= {f"{name}XYZ": xyz(primary), f"{name}TRC": curve}
    starts = np.cumsum([132 + 12 * len(tags), *map(len, tags.values())])
    header = struct.pack(">I4xI12s12x4s28x", starts[-1], 2 << 24, f"mntr{space:4}XYZ ".encode(), b"acsp") + xyz(D50)[8:]
    table = (struct.pack(">4sII", name.encode(), starts[i], len(tags[name])) for i, name in enumerate(tags))
    return b"".join([header.ljust(128, b"\0"), struct.pack(">I", len(tags)), *table, *tags.values()])


def shown(stored):
    """The sRGB of values under `profile`."""
    light = (np.atleast_3d(stored) / 255) ** GAMMA
    light = light.repeat(3, -1) if stored.ndim == 2 else (light @ np.linalg.solve(SRGB, PROPHOTO).T).clip(0, 1)
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def encoded(image, embedded, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind, icc_profile=embedded)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("RGB", "WEBP"), ("RGB", "TIFF"), *((mode, "PNG") for mode in ("RGBA", "P", "L", "LA", "I;16"))],
)
def test_a_profile_is_applied_to_a_file_and_to_a_pillow_image(mode, kind):
    grey = mode[0] in "LI"
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    image = deep if mode == "I;16" else Image.fromarray(PIXELS).convert(mode)
    stored = images.read_image(encoded(image, None, kind))
    expected, tagged = (
        shown(stored[..., 0] if grey else stored),
        encoded(image, profile("GRAY" if grey else "RGB"), kind),
    )
    assert np.abs(expected - stored).mean() > 10
    assert_allclose(images.read_image(tagged), expected, atol=2)
    opened = Image.open(io.BytesIO(tagged))
    for _ in range(2):  # The caller's image must stay as it was.
        assert_array_equal(decode(opened)[0], images.read_image(tagged))


@pytest.mark.parametrize(
    "embedded",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile(name)).tobytes() for name in ("sRGB", "LAB")]
    + [profile("GRAY"), profile("CMYK"), profile("RGB")[:200], b"text"],
    ids=["sRGB", "Lab", "grey", "without tables", "cut", "no profile"],
)
def test_srgb_and_a_profile_that_cannot_apply_change_no_bit(embedded):
    assert_array_equal(images.read_image(encoded(Image.fromarray(PIXELS), embedded)), PIXELS)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_grey_profile_outlasts_a_change_of_mode(mode):
    opened = Image.open(io.BytesIO(encoded(Image.fromarray(PIXELS[..., 0]), profile("GRAY"))))
    assert_allclose(decode(opened.convert(mode))[0], shown(PIXELS[..., 0]), atol=2)


def test_datasets_are_converted_and_a_run_still_knows_their_files(cli, tmp_path):
    source = write_folder(tmp_path / "in", 12)
    described = lambda: plan_for(micro(changes={"data.sources": (source,)}), 1).description
    first = lambda source: load_example(open_dataset(source).split("train").frames[0], None, "right")
    before, plain = described(), first(source)
    for path in [*tmp_path.glob("in/*/left/*"), *tmp_path.glob("in/*/right/*")]:
        path.write_bytes(encoded(Image.fromarray(images.read_image(path)), profile("RGB")))
    # `before` is what a release that ignored profiles stored of the same files.
    after = described()
    assert (after.data_means, after.divisions) == (before.data_means, before.divisions)
    cli("prepare", "folder", tmp_path / "in", "--data-dir", tmp_path / "d")
    for example in (first(source), first(f"folder:{tmp_path / 'd'}")):
        assert np.abs(example.image - shown(plain.image)).mean() < 0.5
        assert np.abs(example.view.image - shown(plain.view.image)).mean() < 0.5
