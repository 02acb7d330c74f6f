"""Embedded ICC profiles. The networks take sRGB, which is also what an image without a profile is taken to be."""

import contextlib
import contextvars
import functools
import io
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # Pillow's, by a profile's colour space
_SAME = 2  # Of 255. The many profiles of sRGB differ by this much, and their images keep every bit.
_converting = contextvars.ContextVar("converting", default=True)


@contextlib.contextmanager
def as_stored() -> Iterator[None]:
    """Ignores profiles on this thread. Runs recognise their files by these values, which no release changes."""
    token = _converting.set(False)
    try:
        yield
    finally:
        _converting.reset(token)


@functools.lru_cache(8)
def _transform(embedded: bytes) -> ImageCms.ImageCmsTransform | None:
    """To sRGB. None if it would change nothing, or if the profile is damaged, which viewers pass over too."""
    try:
        profile = ImageCms.getOpenProfile(io.BytesIO(embedded))
        mode = _MODES[profile.profile.xcolor_space]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, KeyError, UnicodeDecodeError):
        return None
    colours = list(itertools.product(range(0, 256, 15), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SAME else None


def _without_alpha(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode:
        return image
    return (image.convert("RGBA") if image.has_transparency_data else image).convert(mode)


def _is_in(space: str, image: Image.Image) -> bool:
    """A converted image may still carry its earlier profile. That holds for grey whatever mode it is kept in."""
    if image.mode in ("CMYK", "LAB"):
        return space == image.mode
    if image.mode in ("1", "L", "LA"):
        return space == "L"
    if space == "L":
        pixels = np.asarray(_without_alpha(image, "RGB"))
        return bool((pixels == pixels[..., :1]).all())
    return space == "RGB"


def srgb(image: Image.Image, profile: object) -> Image.Image:
    """An 8-bit image of any mode as RGB, through the `profile` that its file holds, if any."""
    transform = _transform(profile) if isinstance(profile, bytes) and _converting.get() else None
    if transform and _is_in(transform.input_mode, image):
        return transform.apply(_without_alpha(image, transform.input_mode))
    return _without_alpha(image, "RGB")
