"""What all packagings of NYU Depth v2 share."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from depthjax.data.frames import Asset, Frame
from depthjax.errors import InputError
from depthjax.ops import Camera

CAMERA = Camera(518.8579, 519.46961, 325.58245, 253.73617)
SIZE = (480, 640)
SPLITS = ("train", "test")
RAW = {"raw": "the Kinect's depth with its holes, as camera z"}
INPAINTED = {"inpainted": "in-painted Kinect depth as camera z; not comparable with scores on raw depth"}


def frame(name: str, folder: str, image: Asset, truths: Mapping[str, Asset]) -> Frame:
    """A frame whose scene is its folder's room: kitchen_0028a and kitchen_0028b_out are one."""
    room = re.match(r".+_\d{4}", folder)
    return Frame(name, room[0] if room else "", CAMERA, image, truths, size=SIZE)


def only_copy(places: Iterable[Path]) -> Path | None:
    """The one place, however many links lead to it. Of several copies, any might be partial or altered."""
    distinct: dict[Path, Path] = {}
    for place in places:
        distinct.setdefault(place.resolve(), place)
    if len(distinct) > 1:
        raise InputError(f"{' and '.join(map(str, distinct.values()))} each hold NYU; name a directory with one copy")
    return next(iter(distinct.values()), None)
