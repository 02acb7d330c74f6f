"""Random streets of boxes, and a ray caster that draws them with exact depth.

World axes are x right, y down and z along the road, in metres, with the ground at y = 0. Sizes are those of real
lanes, storeys and vehicles, and the camera's height barely varies, so one image is enough to infer depth.
"""

import dataclasses
import enum
import itertools
from collections.abc import Iterator

import numpy as np

from depthjax.ops import Camera, Pose
from depthjax.resizing import Size

FARTHEST = 120.0  # Beyond it there is haze and no truth.
_LANE = 3.5
_STOREY = 3.0
_HAZE = np.array([0.78, 0.82, 0.88], np.float32)
_NOISE = np.random.default_rng(0).uniform(-1, 1, (128, 128)).astype(np.float32)


class Surface(enum.IntEnum):
    """Which pattern a box is painted with."""

    GROUND, WALL, BODY, CABIN, PLAIN = range(5)


@dataclasses.dataclass(frozen=True)
class Box:
    """An axis-aligned box. `speed` is along z, in metres per frame."""

    low: np.ndarray
    high: np.ndarray
    surface: Surface
    colour: np.ndarray
    speed: float = 0.0


@dataclasses.dataclass(frozen=True)
class Street:
    """A scene, and the camera's path through it."""

    boxes: list[Box]
    half_width: float  # of the road
    verge: np.ndarray  # the colour beside it
    light: np.ndarray  # the brightness of faces that look along x, y and z
    cameras: tuple[Pose, Pose]  # world to camera, in this frame and the next


def _box(x: float, z: float, size: tuple[float, float, float], lift: float, *look: object) -> Box:
    width, height, length = size
    low, high = [x - width / 2, -lift - height, z], [x + width / 2, -lift, z + length]
    return Box(np.array(low, np.float32), np.array(high, np.float32), *look)  # type: ignore[arg-type]


def _vehicle(rng: np.random.Generator, x: float, z: float, speed: float) -> Iterator[Box]:
    colour = rng.uniform(0.05, 0.9, 3) * 0.7 + rng.uniform(0, 0.3)
    lorry = rng.random() < 0.2
    width, body, cabin, length = np.array((2.4, 1.5, 1.2, 7.5) if lorry else (1.8, 0.7, 0.55, 4.3)) * rng.uniform(
        0.95, 1.05
    )
    inset = 0.0 if lorry else 0.2 * length
    yield _box(x, z, (width, body, length), 0.25, Surface.BODY, colour, speed)
    yield _box(x, z + inset, (width - 0.2, cabin, length - 2 * inset), 0.25 + body, Surface.CABIN, colour, speed)
    for side, axle in itertools.product((-1, 1), (0.3, length - 0.9)):
        yield _box(x + side * (width / 2 - 0.1), z + axle, (0.25, 0.6, 0.6), 0, Surface.PLAIN, np.full(3, 0.05), speed)


def _roadside(rng: np.random.Generator, side: int, half_width: float) -> Iterator[Box]:
    z, setback, built = -5.0, rng.uniform(2, 12), rng.uniform(0.4, 1)
    while z < FARTHEST - 30:
        length, x = rng.uniform(8, 25), side * (half_width + setback + rng.uniform(0, 3) + 6)
        if rng.random() < built:
            colour = rng.uniform(0.35, 0.8) + rng.uniform(-0.15, 0.15, 3)
            yield _box(x, z, (12, _STOREY * rng.integers(1, 6), length), 0, Surface.WALL, colour)
        z += length + rng.uniform(0, 6)
    for z in rng.uniform(6, 60, rng.integers(0, 4)):  # Trees.
        x, crown = side * (half_width + rng.uniform(1, 2)), rng.uniform(1.5, 3)
        yield _box(x, z, (0.35, 2.8, 0.35), 0, Surface.PLAIN, np.array([0.3, 0.22, 0.15]))
        yield _box(
            x,
            z - crown / 2,
            (crown, crown, crown),
            2.8,
            Surface.PLAIN,
            rng.uniform(0.7, 1.3) * np.array([0.2, 0.4, 0.15]),
        )


def _looking(position: np.ndarray, yaw: float, pitch: float) -> Pose:
    about_y = np.array([[np.cos(yaw), 0, -np.sin(yaw)], [0, 1, 0], [np.sin(yaw), 0, np.cos(yaw)]])
    about_x = np.array([[1, 0, 0], [0, np.cos(pitch), -np.sin(pitch)], [0, np.sin(pitch), np.cos(pitch)]])
    return Pose(about_x @ about_y, -about_x @ about_y @ position)


def camera_path(rng: np.random.Generator) -> tuple[Pose, Pose]:
    """Where the camera is in this frame and the next."""
    position = np.array([rng.choice([-0.5, 0.5]) * _LANE + rng.uniform(-0.5, 0.5), -rng.uniform(1.62, 1.68), 0])
    yaw, pitch = rng.uniform(-0.15, 0.15), rng.uniform(-0.02, 0.02)
    later = position + np.array([rng.uniform(-0.05, 0.05), 0, rng.uniform(0.5, 1.5)])
    return _looking(position, yaw, pitch), _looking(later, yaw + rng.uniform(-0.01, 0.01), pitch)


def random_street(rng: np.random.Generator, cameras: tuple[Pose, Pose]) -> Street:
    """A road of two or four lanes with traffic, about half of it moving, between buildings and trees."""
    lanes = rng.integers(1, 3)
    boxes = [box for side in (-1, 1) for box in _roadside(rng, side, lanes * _LANE)]
    for lane in range(-lanes, lanes):
        z = 5 + rng.exponential(14)
        while z < 70:
            speed = rng.uniform(0.3, 1.5) * np.sign(lane + 0.5) * (rng.random() < 0.5)
            boxes += _vehicle(rng, (lane + 0.5) * _LANE + rng.uniform(-0.4, 0.4), z, speed)
            z += 10 + rng.exponential(20)
    verge = rng.uniform([0.3, 0.35, 0.2], [0.5, 0.55, 0.4])
    return Street(boxes, lanes * _LANE, verge, rng.uniform([0.6, 0.9, 0.7], [1.0, 1.1, 1.1]), cameras)


def _cast(
    corners: np.ndarray, camera: Camera, pose: Pose, origin: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per pixel: the depth of the first hit, its box (-1 for the ground), and the axis that its face looks along."""
    inverse = 1 / np.where(rays == 0, np.float32(1e-9), rays)
    depth = np.where(rays[1] > 0, -origin[1] * inverse[1], np.float32(np.inf))
    which, axis = np.full(depth.shape, -1), np.ones(depth.shape, int)
    # Each box is tested only inside the rectangle that its eight corners span in the image.
    eight = np.stack([corners[:, choice, range(3)] for choice in itertools.product((0, 1), repeat=3)], 1)
    x, y, z = np.moveaxis(eight @ pose.rotation.T + pose.translation, -1, 0)
    columns, rows = camera.fx * x / np.maximum(z, 1e-3) + camera.cx, camera.fy * y / np.maximum(z, 1e-3) + camera.cy
    spans = np.stack([rows.min(1), rows.max(1) + 1, columns.min(1), columns.max(1) + 1], 1).clip(0, 1e6).astype(int)
    for index, (top, bottom, left, right) in enumerate(spans):
        window = np.s_[top:bottom, left:right]
        first, second = (corners[index] - origin)[..., None, None] * inverse[:, top:bottom, left:right]
        entries = np.minimum(first, second)
        enter = entries.max(0)
        hit = (enter > 0) & (enter <= np.maximum(first, second).min(0)) & (enter < depth[window])
        depth[window][hit], which[window][hit], axis[window][hit] = enter[hit], index, entries[:, hit].argmax(0)
    return depth, which, axis


def _grain(u: np.ndarray, v: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Blotches fixed to the surface. Each size fades out before a pixel outgrows it, so that views agree."""
    total = np.zeros_like(u)
    for cell in (0.15, 0.6, 2.4):
        noise = _NOISE[np.floor(u / cell).astype(int) & 127, np.floor(v / cell).astype(int) & 127]
        total += noise * np.clip(1.5 - footprint / cell, 0, 1)
    return 1 + 0.12 * total


def _paint(street: Street, surface: np.ndarray, colour: np.ndarray, u: np.ndarray, v: np.ndarray) -> None:
    """Adds markings to `colour`. On the ground u is x and v is z; on a box v is the height above its base."""
    ground = surface == Surface.GROUND
    road = ground & (np.abs(u) < street.half_width + 0.1)
    colour[road] = 0.3
    line = np.abs((u + _LANE / 2) % _LANE - _LANE / 2) < 0.1
    colour[road & line & ((v % 6 < 3) | (np.abs(u) > street.half_width - 0.2))] = 0.9
    window = (surface == Surface.WALL) & (np.abs(u % 2.5 - 1.25) < 0.6) & (np.abs(v % _STOREY - 1.7) < 0.7)
    colour[window | ((surface == Surface.CABIN) & (v > 0.05) & (v < 0.48))] = (0.1, 0.14, 0.2)
    colour[(surface == Surface.BODY) & (v < 0.15)] *= 0.4


def render(
    street: Street, camera: Camera, size: Size, *, frame: int = 0, baseline: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 image and the depth in frame 0 or 1, seen from `baseline` metres to the right of the camera."""
    rotation, translation = street.cameras[frame]
    pose = Pose(rotation, translation - np.array([baseline, 0, 0]))
    origin = (-rotation.T @ pose.translation).astype(np.float32)
    rows, columns = np.indices(size)
    # Rays have camera z = 1, so the distance along one is the depth.
    rays = np.stack([(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy, np.ones(size)])
    rays = np.einsum("ji,jhw->ihw", rotation, rays).astype(np.float32)
    corners = np.array([(box.low, box.high) for box in street.boxes], np.float32).reshape(-1, 2, 3)
    corners[..., 2] += np.array([box.speed * frame for box in street.boxes])[:, None]
    depth, which, axis = _cast(corners, camera, pose, origin, rays)

    seen = depth < FARTHEST
    depth = np.where(seen, depth, np.float32(FARTHEST))
    # Textures are fixed to each box, and move with it. The last entry of each table is the ground's.
    anchors = np.concatenate([corners[:, 1], np.zeros((1, 3), np.float32)])
    x, y, z = origin[:, None, None] + rays * depth - np.moveaxis(anchors[which], -1, 0)
    u, v = np.where(axis == 0, z, x), np.where(axis == 1, z, -y)
    colour = np.array([*(box.colour for box in street.boxes), street.verge], np.float32)[which]
    _paint(street, np.array([*(box.surface for box in street.boxes), Surface.GROUND])[which], colour, u, v)
    slant = np.maximum(np.abs(np.take_along_axis(rays, axis[None], 0)[0]), 0.02)
    colour *= (_grain(u, v, depth / camera.fx / np.sqrt(slant)) * street.light.astype(np.float32)[axis])[..., None]
    colour += (_HAZE - colour) * (depth / FARTHEST * 0.5)[..., None]
    sky = _HAZE + np.minimum(rays[1], 0)[..., None] * np.array([1.0, 0.6, 0.0], np.float32)
    image = np.where(seen[..., None], colour, sky)
    return (image.clip(0, 1) * 255 + 0.5).astype(np.uint8), np.where(seen, depth, np.float32(0))
