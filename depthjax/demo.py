"""The whole library in a few minutes, with no download: train on generated streets, then score unseen ones."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from depthjax import files, images, pictures, training
from depthjax.data import open_dataset
from depthjax.data.frames import DEPTH
from depthjax.evaluation import Result, evaluate
from depthjax.inference import load
from depthjax.ops import Camera
from depthjax.views import View

PICTURE = "demo.png"


@dataclasses.dataclass(frozen=True)
class RowMedians:
    """The baseline to beat: it ignores the image, and predicts each row's median training depth."""

    rows: np.ndarray
    metric: bool = True
    required_view: str | None = None

    @classmethod
    def of(cls, depths: np.ndarray) -> "RowMedians":
        """From truth maps `[N, H, W]`."""
        by_row = np.ma.masked_equal(depths.swapaxes(0, 1).reshape(depths.shape[1], -1), 0)
        return cls(np.ma.median(by_row, 1).filled(np.ma.median(by_row)))

    def network_maps(self, image: np.ndarray, camera: Camera, view: View | None = None) -> tuple[np.ndarray, None]:
        """The same map for any image."""
        return self.rows[:, None], None


def run(config: ConfigDict, workdir: files.PathLike) -> tuple[Result, Result] | None:
    """Trains, and writes `PICTURE`. Returns the model's and the baseline's scores, or None if it was interrupted."""
    if training.train(config, workdir) < config.num_steps:
        return None
    model, source = load(workdir), config.data.sources[0]
    dataset = open_dataset(source)
    baseline = RowMedians.of(np.stack([frame.truths[DEPTH].load() for frame in dataset.split("train").frames[:200]]))
    rows = []
    for frame in dataset.split("test").frames[:4]:
        image = frame.image.load()
        row = image, frame.truths[DEPTH].load(), model.predict(image, frame.camera.fx)
        rows.append([array.repeat(2, 0).repeat(2, 1) for array in row])
    picture = pictures.comparison(rows, model.description.depth_range)
    files.write_whole(files.location(workdir) / PICTURE, images.encode(picture))
    return evaluate(model, source), evaluate(baseline, source)
