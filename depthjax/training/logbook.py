"""What a run tells its user: a progress bar, `metrics.jsonl` and TensorBoard."""

import json
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from clu import metrics
from etils import epath
from ml_collections import ConfigDict
from tqdm import tqdm

from depthjax import files
from depthjax.lazy_tensorflow import tensorflow
from depthjax.storage.description import LOG

log = logging.getLogger(__name__)


def _drop_after(path: epath.Path, step: int) -> None:
    """Removes what a killed run logged past its last checkpoint, a half-written line included."""
    if path.exists():
        lines = [line for line in files.read_text(path).splitlines(keepends=True) if line.endswith("}\n")]
        files.write_whole(path, "".join(line for line in lines if json.loads(line)["step"] <= step).encode())


class Logbook:
    """Averages the steps' metrics between entries."""

    def __init__(self, workdir: epath.Path, config: ConfigDict, start: int) -> None:
        self._path, self._config = workdir / LOG, config
        _drop_after(self._path, start)
        self._tensorboard: Any = None
        if config.tensorboard:
            tensorflow()
            from clu import metric_writers

            self._tensorboard = metric_writers.SummaryWriter(str(workdir / "tensorboard"))
        layout = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left{postfix}"
        self._bar = tqdm(total=config.num_steps, initial=start, bar_format=layout, smoothing=0.05, disable=None)
        self._averages: dict[str, metrics.Average] = {}
        self._since: tuple[int, float] | None = None

    @property
    def wants_pictures(self) -> bool:
        """Whether `pictures` has anywhere to go."""
        return self._tensorboard is not None

    def _rate(self, step: int) -> float | None:
        """Images per second since the last entry, or since the first step, which includes compilation."""
        first, began = self._since = self._since or (step, time.perf_counter())
        return (step - first) * self._config.batch_size / (time.perf_counter() - began) if step > first else None

    def step(self, step: int, averages: Mapping[str, metrics.Average], *, last: bool) -> None:
        """Counts a finished step, and writes an entry if one is due."""
        for name, average in averages.items():
            self._averages[name] = self._averages[name].merge(average) if name in self._averages else average
        rate = self._rate(step)
        if rate and "loss" in averages:
            self._bar.set_postfix_str(f"{rate:.1f} images/s, loss {averages['loss'].total:.3f}", refresh=False)
        self._bar.update()
        if last or step % self._config.log_every == 0:
            # A term with nothing to count, such as the stereo loss without stereo, is zero.
            values = {name: float(a.total / a.count) if a.count else 0.0 for name, a in self._averages.items()}
            self.scalars(step, values | ({"images_per_second": rate} if rate else {}))
            if self._bar.disable and "loss" in values:
                left = (self._config.num_steps - step) * self._config.batch_size / rate if rate else 0
                speed = f", {rate:.1f} images/s, {tqdm.format_interval(left)} left" if rate else ""
                log.info(f"step {step}/{self._config.num_steps}: loss {values['loss']:.4f}{speed}")
            self._averages, self._since = {}, (step, time.perf_counter())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Writes one entry."""
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
        if self._tensorboard:
            self._tensorboard.write_scalars(step, values)

    def pictures(self, step: int, pictures: Mapping[str, np.ndarray]) -> None:
        """Writes uint8 pictures to TensorBoard."""
        self._tensorboard.write_images(step, {name: picture[None] for name, picture in pictures.items()})
        self._tensorboard.flush()

    def close(self) -> None:
        """Ends the bar, and flushes TensorBoard."""
        self._bar.close()
        if self._tensorboard:
            self._tensorboard.close()
