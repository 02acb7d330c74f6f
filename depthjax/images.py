"""Decoding images and depth maps. Images are upright uint8 sRGB `[H, W, 3]`; depth is float32 metres `[H, W]`."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from depthjax import colour
from depthjax.errors import InputError

MAX_PIXELS = 80_000_000
DEPTH_SUFFIXES = (".png", ".npy")
_LEAST_PEAK = 2**12  # A 16-bit image that stays below it may hold a sensor's 8 to 12 bits.
_DEEP = re.compile(r";16[BLN]|, 65535\)$")  # in a decoder's settings: PNG's or TIFF's raw mode, or PPM's maximum
_UNKNOWN_RANGE = "which leaves its range unknown; scale it to 8 or 16 bits"
_WHITE_IS_ZERO = 0  # A kind of grey TIFF, which Pillow inverts only up to 8 bits.


def depth_unit(*, metric: bool) -> str:
    """What pictures and files call the unit of depth."""
    return "m" if metric else "(relative)"


@functools.cache
def image_suffixes() -> frozenset[str]:
    """The suffixes of all that Pillow decodes."""
    stubs = ("HDF5", "BUFR", "GRIB", "MPEG", "EPS")  # Recognised, but decoded only by outside programs.
    return frozenset(s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN and kind not in stubs)


def require_size(label: object, height: int, width: int) -> None:
    """Refuses an empty image, or one past the pixel limit."""
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{label}: is {width}x{height} pixels; the limit is 1 to {MAX_PIXELS:,} pixels")


@contextlib.contextmanager
def explained(label: object) -> Iterator[None]:
    """Turns a failure to decode an image into a message that names it."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{label}: is too large; the limit is {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{label}: is not an image, or is damaged") from error
    except Exception as error:  # Each of Pillow's decoders has its own kinds.
        raise InputError(f"{label}: cannot read the image: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def opened(source: Path | bytes, label: object = None) -> Iterator[Image.Image]:
    """The image, checked but not yet decoded. A failure to decode it inside the block names the file."""
    label = label or source
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that EXIF turns by a quarter.
    with (
        explained(label),
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
        Image.open(file) as image,
    ):
        require_size(label, image.height, image.width)
        if image.format == "EPS":  # PostScript is a program, which Pillow would hand to Ghostscript.
            raise InputError(f"{label}: PostScript is not supported; convert it to PNG")
        yield image


def upright_rgb(image: Image.Image, *, accept_dark: bool = False) -> np.ndarray:
    """The pixels as a viewer shows them: rotated by EXIF, in sRGB with 8 bits, without alpha."""
    # Only the decoder's settings tell that colour had 16 bits, and decoding discards them.
    deep = not accept_dark and any(_DEEP.search(str(tile.args)) for tile in getattr(image, "tile", ()))
    negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits at 255.
        values, deep = eight_bit(np.asarray(image)), False
        image = Image.fromarray(255 - values if negative else values)
    # With the low byte gone, 8-bit values look like pure black. PPM's decoder rounds where the others cut.
    if deep and np.asarray(colour.srgb(image, None)).max() <= _LEAST_PEAK >> 8:
        raise ValueError(f"it is black, or stays below about {_LEAST_PEAK}, {_UNKNOWN_RANGE}")
    return np.asarray(colour.srgb(image, profile))


def eight_bit(values: np.ndarray) -> np.ndarray:
    """The high byte of 16-bit values, which is what Pillow keeps of a 16-bit colour image."""
    if 0 < (brightest := values.max()) < _LEAST_PEAK or brightest >= 2**16:
        raise ValueError(f"its largest value is {brightest}, {_UNKNOWN_RANGE}")
    return (np.maximum(values, 0) >> 8).astype(np.uint8)


def read_image(source: Path | bytes, label: object = None, *, accept_dark: bool = False) -> np.ndarray:
    """Decodes any image that Pillow opens. 16-bit colour that is nearly black is refused, unless `accept_dark`."""
    with opened(source, label) as image:
        return upright_rgb(image, accept_dark=accept_dark)


def read_array(path: Path) -> np.ndarray:
    """A two-dimensional numeric `.npy` file. Axes of length one beyond the two are dropped."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # Reads the header only, and never unpickles.
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot read the array: {error}") from error
    values = array.squeeze() if array.ndim > 2 else array
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise InputError(f"{path}: holds {array.dtype} of shape {array.shape}, not a depth map of rows by columns")
    require_size(path, *values.shape)
    return np.array(values)


def read_depth_values(path: Path, scale: float | None, *, bits: tuple[int, ...] = (8, 16)) -> np.ndarray:
    """Metres as stored: a PNG's or integer array's values divided by `scale`, or a float array as it is."""
    if path.suffix.lower() == ".npy":
        values = read_array(path)
    else:
        with opened(path) as image:
            found = 8 if image.mode == "L" else 16 if image.mode.startswith("I") else None
            if found not in bits:
                actual = f"{found}-bit" if found else f"a picture (mode {image.mode})"
                expected = " or ".join(f"{b}-bit" for b in bits)
                raise InputError(f"{path}: is {actual}, but depth in this format is one {expected} channel")
            values = np.asarray(ImageOps.exif_transpose(image))
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    if scale is None:
        raise InputError(
            f"{path}: holds integers, and no depth scale says how many make a metre (256, 1000 and 100 are all "
            "common). Give depth_scale in cameras.csv, or --depth-scale."
        )
    return values.astype(np.float32) / np.float32(scale)


def measured(depth: np.ndarray) -> np.ndarray:
    """Truth with every mark for "no measurement" (NaN, infinity, a negative value) replaced by 0."""
    return np.where(np.isfinite(depth) & (depth > 0), depth, 0).astype(np.float32, copy=False)


def read_depth(path: Path, scale: float | None, *, bits: tuple[int, ...] = (8, 16)) -> np.ndarray:
    """A truth map, with 0 where there is no measurement."""
    return measured(read_depth_values(path, scale, bits=bits))


def encode(pixels: np.ndarray, kind: str = "PNG") -> bytes:
    """The bytes of an image file. PNG compression is light, which is several times faster for a tenth more bytes."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, compress_level=1, quality=90)
    return buffer.getvalue()
