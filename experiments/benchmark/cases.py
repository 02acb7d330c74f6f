"""What is measured. Nothing here imports a framework, so a peer's process never loads JAX."""

import dataclasses
import itertools
import re
from collections.abc import Collection
from pathlib import Path

SIZES = ((192, 640), (320, 960), (480, 640), (704, 2432))
_PMPNET_SIZE = (336, 960)
MODELS = ("v2depth_fast", "v2depth_kitti", "pmpnet_kitti", "v2depth_plus", "v2depth_dino", "pmpnet_plus")
OPS = (
    *("bilinear_sample", "warp", "warp_rows", "cost_map", "correlation_volume"),
    *("volume_render", "render_rows", "convex_upsample", "attention"),
)
PIPELINES = ("pillow", "decoding", "stored")
FRAMES = 16  # in each split of a command's dataset
COMMANDS = {"prepare": 2 * FRAMES, "train": 4, "eval": FRAMES, "predict": FRAMES}  # frames in all; for `train`, a batch
NO_NETWORK = "no_network"
PHOTO = (3000, 4000)
DEPTH_ANYTHING, TORCHVISION = "depth_anything", "torchvision"
# Masked, 3x3, on the 1/6 grid of PMPNet's input, with as many channels out as in.
DEFORMABLE = {"channels": 128, "groups": 2, "dilation": 2}
DEFORMABLE_GRID = (56, 160)


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the table."""

    task: str  # forward, backward (with the forward pass), predict, train, call, pipeline or command
    subject: str
    size: tuple[int, int]
    batch: int

    def __str__(self) -> str:
        return f"{self.task} {self.subject} {self.size[0]}x{self.size[1]} x{self.batch}"

    @property
    def in_pytorch(self) -> bool:
        """Whether its process loads PyTorch, and not JAX."""
        return self.subject in (DEPTH_ANYTHING, TORCHVISION)

    @property
    def group(self) -> "Case":
        """The case that this one is compared with, and so timed beside; otherwise itself."""
        if self.task == "predict":
            return Case(self.task, DEPTH_ANYTHING, SIZES[1] if self.size == _PMPNET_SIZE else self.size, self.batch)
        if (self.task, self.subject) == ("command", "train"):
            return Case("train", "v2depth_fast", self.size, self.batch)
        if self.task == "pipeline":
            return dataclasses.replace(self, subject="pillow")
        return dataclasses.replace(self, subject=TORCHVISION) if self.subject == "deform_conv2d" else self


@dataclasses.dataclass(frozen=True)
class Limits:
    """How much each case may cost, and where it may write."""

    seconds: float  # of timed calls in a turn
    gflop: float  # per call; a larger program is not run
    scratch: Path
    calls: int = 3  # the fewest in a turn


PEAK = Case("forward", "matmul", (4096, 4096), 1)  # What the device reaches at best.
FIRST_STEP = Case("command", "first_step", SIZES[1], 4)  # `train` of v2depth_kitti for one step, from start to exit


def model_case(task: str, model: str, batch: int, size: tuple[int, int] = SIZES[1]) -> Case:
    """PMPNet's own size is 336x960, where the others' is 320x960."""
    return Case(task, model, _PMPNET_SIZE if model.startswith("pmpnet") and size == SIZES[1] else size, batch)


def every_case() -> list[Case]:
    """The whole grid."""
    cases = [PEAK]
    for task, subject in itertools.product(("forward", "backward"), ("deform_conv2d", TORCHVISION)):
        grids = (DEFORMABLE_GRID if size == SIZES[1] else (size[0] // 6, size[1] // 6) for size in SIZES)
        cases += [Case(task, subject, grid, 4) for grid in grids]
    cases += [Case("backward", op, size, 1) for op in OPS for size in SIZES]
    for task, models, batches in (("predict", (DEPTH_ANYTHING, *MODELS), (1, 16)), ("train", MODELS, (4, 16))):
        cases += [model_case(task, *rest) for rest in itertools.product(models, batches, SIZES)]
    photos = SIZES[1], (375, 1242), (1080, 1920), PHOTO
    cases += [Case("call", subject, size, 1) for subject in ("v2depth_fast", NO_NETWORK) for size in photos]
    cases += [Case("pipeline", kind, size, 4) for kind in PIPELINES for size in SIZES]
    cases += [Case("command", name, size, count) for size in SIZES for name, count in COMMANDS.items()]
    cases += [Case("command", "predict", size, 1) for size in (SIZES[0], PHOTO)]
    cases += [Case("command", name, SIZES[0], 256) for name in ("predict", "video")]
    return [*cases, FIRST_STEP]


def matching(patterns: list[str]) -> list[Case]:
    """The cases whose name matches any of these regular expressions."""
    return [case for case in every_case() if any(re.search(pattern, str(case)) for pattern in patterns)]


def groups_to_run(wanted: list[Case], done: Collection[str]) -> list[list[Case]]:
    """The groups with a wanted case that is not `done`. Their done cases run again, to be timed beside it."""
    chosen = [case for case in every_case() if case in wanted or str(case) in done]
    groups = dict.fromkeys(case.group for case in wanted if str(case) not in done)
    return [[case for case in chosen if case.group == group] for group in groups]


def loads(groups: list[list[Case]], *, together: bool) -> list[list[list[Case]]]:
    """The groups that are compiled at once. The first step's figure is its compilation, so it is always alone."""
    joined = [group for group in groups if together and FIRST_STEP not in group]
    return [joined] * bool(joined) + [[group] for group in groups if group not in joined]
