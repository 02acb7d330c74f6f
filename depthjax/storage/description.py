"""What must be known of a model besides its weights. A run keeps it in `run.json`."""

import dataclasses
from typing import Any

from depthjax import files, images
from depthjax.errors import InputError
from depthjax.framing import Framing

FORMAT_VERSION = 1
FILE, LOG, LATEST, BEST = "run.json", "metrics.jsonl", "checkpoints", "best"  # The entries of a run.


@dataclasses.dataclass(frozen=True)
class Description:
    """Plain data, so that reading it runs no code."""

    config: dict[str, Any]  # as given
    model: dict[str, Any]  # `config["model"]`, with what the training data decided
    framing: Framing
    focal_px: float  # the training camera's fx, in pixels of the network's input
    metric: bool  # false if no training depth had a known scale
    depth_range: tuple[float, float]  # of nearly all training depth; pictures use it
    unsupervised_top: float  # the share of rows, from the top, in which training saw almost no truth
    data_digest: str  # of the training frames' names
    environment: dict[str, Any]  # library versions and hardware
    data_means: dict[str, float] = dataclasses.field(default_factory=dict)  # tell other frames with the same names
    hold_out_rule: int = 1  # of `data.splits`, by which the run chose its validation frames
    divisions: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # of each source; see `data.divisions`

    @property
    def unit(self) -> str:
        """What the model's output is in."""
        return images.depth_unit(metric=self.metric)

    def to_json(self) -> dict[str, Any]:
        """The stored form."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, stored: Any, origin: files.PathLike) -> "Description":
        """Reads the stored form."""
        try:
            files.require_version(origin, stored["format_version"], FORMAT_VERSION)
            values = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
            values.update(framing=Framing(**stored["framing"]), depth_range=tuple(stored["depth_range"]))
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise InputError(f"{origin}: is not a description of a depthjax model ({error!r})") from error

    @classmethod
    def of_run(cls, workdir: files.PathLike) -> "Description":
        """Reads a run's description."""
        path = files.location(workdir) / FILE
        if not path.exists():
            cause = f"has no {FILE}, so it is not a training run" if path.parent.exists() else "does not exist"
            if path.parent.name in (LATEST, BEST) and (path.parent.parent / FILE).exists():
                cause = (
                    "is part of a run; name the run itself. `depthjax export --best` gives its best weights as a file"
                )
            raise InputError(f"{workdir}: {cause}")
        return cls.from_json(files.read_json(path), path)
