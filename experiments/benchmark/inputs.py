"""Files for the pipeline and the commands to read."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from depthjax import files, images
from depthjax.data import Dataset, load_example, open_dataset
from depthjax.resizing import resize_image, resize_truth
from experiments.benchmark.cases import FRAMES


def stereo_dataset(source: str | None) -> Dataset:
    """Real frames if the user names some. Generated ones compress better, so they flatter every decoder."""
    return open_dataset(source or "synthetic:train=3,size=375x1242")


def _write_folder(root: Path, dataset: Dataset, size: tuple[int, int]) -> None:
    frames = dataset.split("train").frames[:2]
    for number, frame in enumerate(frames):
        example = load_example(frame, dataset.truth_type(None), "right")
        contents = {
            "left": images.encode(resize_image(example.image, size)),
            "right": images.encode(resize_image(example.view.image, size)),
            "depth": images.encode(np.round(resize_truth(example.depth, size).clip(0, 255) * 256).astype(np.uint16)),
        }
        for split in ("train", "test"):
            for index in range(number, FRAMES, len(frames)):
                for side, content in contents.items():
                    files.write_whole(root / split / side / f"{index}.png", content)
    camera = example.camera.resized(*np.divide(size, example.image.shape[:2])[::-1])
    row = ",".join(map(str, ["*", *camera, example.view.pose.baseline, 256]))
    for split in ("train", "test"):
        (root / split / "cameras.csv").write_text(f"name,fx,fy,cx,cy,baseline_m,depth_scale\n{row}\n")


def folder(scratch: Path, source: str | None, size: tuple[int, int]) -> Path:
    """A `folder` dataset of PNG pairs at `size`, made of the source's first frames over and over."""
    root = scratch / f"{size[0]}x{size[1]}"
    with files.locked(files.location(scratch), wait=True):  # Cases that are compiled together share it.
        if not root.exists():
            _write_folder(root, stereo_dataset(source), size)
    return root


def _panning(source: str | None, size: tuple[int, int], count: int) -> Iterator[np.ndarray]:
    scene = resize_image(stereo_dataset(source).split("train").frames[0].image.load(), size)
    return (np.roll(scene, index, 1) for index in range(count))


def photos(root: Path, source: str | None, size: tuple[int, int], count: int) -> Path:
    """A folder of JPEG files."""
    for index, frame in enumerate(_panning(source, size, count)):
        files.write_whole(root / "photos" / f"{index}.jpg", images.encode(frame, "JPEG"))
    return root / "photos"


def video(root: Path, source: str | None, size: tuple[int, int], count: int) -> Path:
    """An MP4 file."""
    from depthjax.inference.video import writer

    with writer(root / "video.mp4", Fraction(25)) as write:
        for index, frame in enumerate(_panning(source, size, count)):
            write(frame, index / 25)
    return root / "video.mp4"
