"""Small models and datasets for the tests."""

import json
import struct
import zlib
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from depthjax import config, images
from depthjax.data import load_example, open_dataset
from depthjax.files import location
from depthjax.storage import checkpoints
from depthjax.storage.description import LATEST

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SCENES = "synthetic:size=32x96,train=20,test=4,baseline=1.5"
SMALL_NET = f"{ROOT / 'examples' / 'small_net.py'}:SmallNet"
MICRO = {
    "V2Depth": {
        "encoder_width": 4,
        "encoder_blocks": (1, 1),
        "features": 8,
        "hidden": 8,
        "ray_samples": 4,
        "stages": 2,
        "iterations": 1,
    },
    "PMPNet": {"encoder_width": 4, "encoder_blocks": (1, 1, 1), "features": 8, "shifts": 6},
    SMALL_NET: {"features": 4},
}


def micro(model=SMALL_NET, changes=()):
    """A config that trains in seconds."""
    settings = {
        "model": model,
        **{f"model.{name}": value for name, value in MICRO[model].items()},
        "num_steps": 6,
        "backbone_weights": "",
        "data.sources": (SCENES,),
        "data.image_size": (32, 96),
        "augment.max_zoom": 1.2,
        "optimizer.learning_rate": 5e-3,
        "pipeline": "memory",
        "tensorboard": False,
        "log_every": 1,
    }
    return config.update(config.derive("default", settings), dict(changes))


def as_arguments(settings):
    """The command line that trains `settings`."""
    flat = config.flatten(settings)
    changes = [f"--config.{key}={value}" for key, value in flat.items() if key != "model.name" and value is not None]
    return ["train", "--config", "default", f"--config.model={flat['model.name']}", *changes]


def logged(workdir, key):
    """The values of `key` in a run's log, by step."""
    entries = map(json.loads, (Path(workdir) / "metrics.jsonl").read_text().splitlines())
    return {entry["step"]: entry[key] for entry in entries if key in entry}


def saved(workdir, step=None):
    """The trees of a checkpoint, by default the latest."""
    directory = location(workdir) / LATEST
    return checkpoints.restore(directory, step or checkpoints.steps(directory)[-1], ["variables", "optimizer"])[0]


def assert_trees_close(actual, expected, tolerance=0.0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def scene(index=0, view="right", source=SCENES):
    return load_example(open_dataset(source).split("test").frames[index], "depth", view)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_folder(root, count=4, *, splits=("train", "test"), scale=256, metric=True, source=SCENES):
    """A dataset in the `folder` layout. Frame i keeps less of its truth the higher i % 4 is."""
    for split in splits:
        for index, frame in enumerate(open_dataset(source).split("train").frames[:count]):
            example = load_example(frame, "depth", "right")
            depth = example.depth * (np.arange(example.depth.shape[1]) % 4 >= index % 4)
            save_image(root / split / "left" / f"f{index:02d}.png", example.image)
            save_image(root / split / "right" / f"f{index:02d}.png", example.view.image)
            save_image(root / split / "depth" / f"f{index:02d}.png", np.round(depth * 256).astype(np.uint16))
        row = ",".join(map(str, ["*", *example.camera, example.view.pose.baseline, scale, metric]))
        (root / split / "cameras.csv").write_text(f"name,fx,fy,cx,cy,baseline_m,depth_scale,metric\n{row}\n")
    return f"folder:{root}"


def swap_views(split):
    for old, new in (("left", "x"), ("right", "left"), ("x", "right")):
        (split / old).rename(split / new)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def png_size_only(path, width, height):
    """A PNG that claims a size and has no pixels, so only a check before decoding can speak of its size."""
    content = bytearray(images.encode(np.zeros((1, 1), np.uint8)))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


def record(path):
    return json.loads(path.with_suffix(".json").read_text())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_gradients(function, *arguments):
    def both(*values):
        result, pull_back = jax.vjp(function, *values)
        return result, pull_back(jax.tree.map(lambda x: normal(*x.shape, seed=9).astype(x.dtype), result))

    return jax.jit(both)(*arguments)
