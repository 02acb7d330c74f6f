"""Times `predict` and `eval` as users call them, from start to exit, on small and large inputs, on CPU."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from depthjax import files, images
from depthjax.data import open_dataset
from depthjax.inference import video
from depthjax.resizing import resize_image
from experiments.processes import measured


def _write_inputs(root: Path) -> None:
    scene = open_dataset("synthetic:test=1,size=375x1242").split("test").frames[0].image.load()
    (root / "one.jpg").write_bytes(images.encode(scene, "JPEG"))
    (root / "12_megapixels.jpg").write_bytes(images.encode(resize_image(scene, (3000, 4000)), "JPEG"))
    small = resize_image(scene, (192, 640))
    for count in (100, 1000):
        with contextlib.closing(video.Writer(root / f"{count}_frames.mp4", Fraction(25))) as writer:
            for index in range(count):
                frame = np.roll(small, index, 1)
                writer.write(frame)
                files.write_whole(root / f"{count}_images" / f"{index}.jpg", images.encode(frame, "JPEG"))


def main(argv: Sequence[str] | None = None) -> None:
    """The command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run or an exported file")
    parser.add_argument("data", help="DATASET:SOURCE, with KITTI-sized test frames")
    parser.add_argument("--json", default="experiments/results/commands.json")
    args = parser.parse_args(argv)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        _write_inputs(root := Path(folder))
        os.environ["DEPTHJAX_CACHE"] = str(root / "cache")
        predict = ["predict", "--model", args.model, "--out", root / "out"]
        names = ("one.jpg", "12_megapixels.jpg", "100_images", "1000_images", "100_frames.mp4", "1000_frames.mp4")
        commands = {
            "--help": ["--help"],
            "predict one.jpg, cold cache": [*predict, root / "one.jpg"],
            **{f"predict {name}": [*predict, root / name] for name in names},
            "eval": ["eval", "--model", args.model, "--data", args.data, "--protocol", "kitti_newcrfs"],
        }
        for name, command in commands.items():
            results[name] = measured(command)
            print(name, results[name], flush=True)
    del results["--help"]["peak_mib"]  # A child starts at this process's peak, which is more than --help takes.
    files.write_json(args.json, results)


if __name__ == "__main__":
    main()
