"""The command line's grammar."""

import argparse
import re
from collections.abc import Sequence

import depthjax

_DATA = "DATASET:SOURCE"
_OVERRIDES = "Any setting can be changed as --config.KEY=VALUE, such as --config.optimizer.learning_rate=1e-4."


class _Once(argparse.Action):
    """Refuses a second value, where someone might expect both to be used."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, _: object = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "is given twice; run the command once for each")
        setattr(namespace, self.dest, value)


def _add_model(parser: argparse.ArgumentParser, choice: argparse._ActionsContainer | None = None) -> None:
    (choice or parser).add_argument(
        "--model", action=_Once, required=not choice, metavar="W", help="a run, or an exported file"
    )
    parser.add_argument("--best", action="store_true", help="use the run's best checkpoint, not its latest")
    parser.add_argument("--model-class", metavar="FILE.py:CLASS", help="needed only for a model of your own")
    parser.add_argument("--iterations", type=int, metavar="N", help="of V2Depth's refiner; fewer are faster")


def _add_split_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split-dir", metavar="S", help="where the published split lists are, to avoid a download")


def _demo(parser: argparse.ArgumentParser) -> None:
    """Train a small model on generated streets, and score it on unseen ones."""
    parser.epilog = _OVERRIDES
    parser.add_argument("--workdir", default="runs/demo", metavar="W", help="default: %(default)s")


def _prepare(parser: argparse.ArgumentParser) -> None:
    """Check a dataset and write it as TFDS shards."""
    parser.add_argument("dataset", metavar="DATASET", help="such as kitti, folder or synthetic")
    parser.add_argument("source", metavar="SOURCE", help="the download as it lies on disk; it is never changed")
    parser.add_argument("--data-dir", required=True, metavar="D", help="where to write; then use --data DATASET:D")
    parser.add_argument(
        "--views", nargs="*", choices=("right", "next"), default=["right"], help="second views to store"
    )
    _add_split_dir(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    """Train a model, or resume a run."""
    parser.epilog = _OVERRIDES
    parser.add_argument("--config", required=True, metavar="NAME_OR_FILE", help="such as v2depth_kitti or v2depth_tiny")
    parser.add_argument("--workdir", required=True, metavar="W", help="where checkpoints and logs go")
    parser.add_argument("--data", action="append", metavar=_DATA, help="repeat it to mix datasets")
    _add_split_dir(parser)
    parser.add_argument("--dry-run", action="store_true", help="print parameters, FLOPs and memory, and stop")
    many = parser.add_argument_group("many hosts")
    many.add_argument("--distributed", action="store_true", help="find the other hosts through Slurm or Cloud TPU")
    many.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: the first host's address")
    many.add_argument("--num-processes", type=int, metavar="N")
    many.add_argument("--process-id", type=int, metavar="I")


def _eval(parser: argparse.ArgumentParser) -> None:
    """Score a model, or saved predictions, under a named protocol."""
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument(
        "--predictions", action=_Once, metavar="DIR", help=".npy in metres, or 16-bit PNG with --depth-scale"
    )
    _add_model(parser, subject)
    against = parser.add_mutually_exclusive_group(required=True)
    against.add_argument("--data", action=_Once, metavar=_DATA)
    against.add_argument("--truth", action=_Once, metavar="DIR", help="depth files with the predictions' names")
    parser.add_argument("--protocol", required=True, metavar="P", help="such as kitti_newcrfs, kitti_bts or plain")
    parser.add_argument("--split", help="default: test; also validation, all, or NAME:N for a seeded subset")
    parser.add_argument("--truth-type", metavar="TYPE", help="for KITTI, improved or raw; default: the protocol's own")
    parser.add_argument("--median-scaling", action="store_true", help="scale each prediction to its truth")
    parser.add_argument("--depth-scale", type=float, metavar="S", help="PNG values per metre")
    parser.add_argument("--json", metavar="F", help="also write the result here")
    parser.add_argument("--report", metavar="F.html", help="also write a page with scores and pictures")
    _add_split_dir(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    """Tell whether two results on the same frames differ by more than chance."""
    parser.add_argument("results", nargs=2, metavar="RESULT.json", help="from eval --json")


def _known_depth(text: str) -> tuple[float, float, float]:
    try:
        x, y, metres = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} should be COLUMN,ROW,METRES") from None
    return x, y, metres


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)x(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} should be HEIGHTxWIDTH, such as 375x1242")
    return int(match[1]), int(match[2])


def _predict(parser: argparse.ArgumentParser) -> None:
    """Write depth for your own images and videos."""
    _add_model(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="images, videos, or folders of them")
    parser.add_argument("--out", required=True, metavar="DIR")
    camera = parser.add_mutually_exclusive_group()
    camera.add_argument("--focal-px", type=float, metavar="F", help="focal length in pixels of the image as supplied")
    camera.add_argument("--fov-deg", type=float, metavar="A", help="horizontal field of view in degrees")
    parser.add_argument(
        "--format", default="npy,preview", help="any of npy,png,preview,ply,uncertainty; default: %(default)s"
    )
    parser.add_argument("--png-scale", type=float, default=256, metavar="S", help="PNG values per metre; default: 256")
    parser.add_argument(
        "--max-uncertainty",
        type=float,
        metavar="U",
        help="leave points with a larger expected relative error out of ply",
    )
    parser.add_argument(
        "--known",
        type=_known_depth,
        action="append",
        default=[],
        metavar="COLUMN,ROW,METRES",
        help="a measured depth, to fit the scale to; repeat it",
    )


def _export(parser: argparse.ArgumentParser) -> None:
    """Write a model as one file, and check that the file gives the same depth."""
    _add_model(parser)
    parser.add_argument("--format", required=True, choices=("safetensors", "stablehlo", "onnx"))
    parser.add_argument("--out", required=True, metavar="F")
    parser.add_argument("--size", type=_size, metavar="HxW", help="of the images that a StableHLO or ONNX file takes")


def _take_overrides(parser: argparse.ArgumentParser, extra: list[str]) -> dict[str, str]:
    overrides = {}
    words = iter(extra)
    for word in words:
        key, equals, value = word.removeprefix("--config.").partition("=")
        if not word.startswith("--config.") or not (equals or (value := next(words, ""))):
            parser.error(f"unrecognized or incomplete argument: {word}")
        overrides[key] = value
    return overrides


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments, with `overrides` for each `--config.KEY=VALUE`."""
    parser = argparse.ArgumentParser("depthjax", description="Metric depth from one image.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=depthjax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for define in (_demo, _prepare, _train, _eval, _compare, _predict, _export):
        about = define.__doc__
        define(commands.add_parser(define.__name__[1:], help=about, description=about, allow_abbrev=False))
    args, extra = parser.parse_known_args(argv)
    if extra and args.command not in ("demo", "train"):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.overrides = _take_overrides(parser, extra)
    return args
