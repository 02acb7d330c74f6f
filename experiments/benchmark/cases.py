"""What is measured. Nothing here imports a framework, so a peer's process never loads JAX."""

import dataclasses
import itertools
import re
from pathlib import Path

SIZES = ((192, 640), (320, 960), (480, 640), (704, 2432))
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
    def is_peer(self) -> bool:
        """Whether it runs in PyTorch."""
        return self.subject in (DEPTH_ANYTHING, TORCHVISION)


@dataclasses.dataclass(frozen=True)
class Limits:
    """How much each case may cost, and where it may write."""

    seconds: float  # of timed calls, beyond the first three
    gflop: float  # per call; a larger program is not run
    scratch: Path


PEAK = Case("forward", "matmul", (4096, 4096), 1)  # What the device reaches at best.
FIRST_STEP = Case("command", "first_step", SIZES[1], 4)  # `train` of v2depth_kitti for one step, from start to exit


def model_case(task: str, model: str, batch: int, size: tuple[int, int] = SIZES[1]) -> Case:
    """PMPNet's own size is 336x960, where the others' is 320x960."""
    return Case(task, model, (336, 960) if model.startswith("pmpnet") and size == SIZES[1] else size, batch)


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
