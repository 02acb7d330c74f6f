"""Each command calls one function of the library. Imports are local, so that each loads only what it uses."""

import collections
import contextlib
import logging
from argparse import Namespace
from typing import TYPE_CHECKING

import depthjax
from depthjax import files
from depthjax.errors import InputError, abridge

if TYPE_CHECKING:
    from depthjax.inference import DepthModel


_FOCAL_SOURCES = {
    "focal_px": "--focal-px",
    "fov_deg": "--fov-deg",
    "exif": "EXIF",
    "training_fov": "the training camera's field of view; for true metres give --focal-px or --fov-deg",
}


def _model(args: Namespace) -> "DepthModel":
    return depthjax.load(args.model, best=args.best, model_class=args.model_class, iterations=args.iterations)


def run_demo(args: Namespace) -> None:
    """`depthjax demo`."""
    from depthjax import config, demo

    if scores := demo.run(config.update_from_text(config.load("v2depth_demo"), args.overrides), args.workdir):
        model, baseline = (result.metrics["abs_rel"] for result in scores)
        print(scores[0])
        print(f"\nabs_rel on unseen scenes is {model:.3f}; each row's median depth gives {baseline:.3f}.")
        print(f"Image, truth and prediction: {files.location(args.workdir) / demo.PICTURE}")


def run_prepare(args: Namespace) -> None:
    """`depthjax prepare`."""
    from depthjax import images
    from depthjax.data import builder, inspection, open_dataset

    dataset = builder.prepare(
        open_dataset(f"{args.dataset}:{args.source}", args.split_dir), args.data_dir, views=args.views
    )
    for name, listing in dataset.splits.items():
        found = inspection.inspect(dataset, listing())
        print(f"{name}: " + "\n  ".join(found.lines))
        if found.contact_sheet is not None:
            sheet = files.location(dataset.source).parent / f"{name}.jpg"
            files.write_whole(sheet, images.encode(found.contact_sheet, "JPEG"))
            print(f"  contact sheet: {sheet}")
    print(f"Use it as --data {args.dataset}:{args.data_dir}")


def run_train(args: Namespace) -> None:
    """`depthjax train`."""
    from depthjax import config, training
    from depthjax.training import hosts

    settings = config.update_from_text(config.load(args.config), args.overrides)
    given = {"data.sources": args.data, "data.split_dir": args.split_dir}
    config.update(settings, {key: value for key, value in given.items() if value})
    peers = args.coordinator, args.num_processes, args.process_id
    if several := args.distributed or any(value is not None for value in peers):
        hosts.connect(*peers)
    with hosts.leaving_alone() if several else contextlib.nullcontext():
        if several and not hosts.is_first():
            logging.getLogger("depthjax").setLevel(logging.ERROR)
        if args.dry_run:
            print(training.dry_run(settings))
        else:
            training.train(settings, args.workdir)


def _check_result_files(paths: list[str], model: str | None) -> None:
    from depthjax import images
    from depthjax.storage import weights

    if len(set(map(files.location, paths))) < len(paths):
        raise InputError(f"{paths[0]}: --json and --report need a file each")
    for path in paths:
        if files.location(path).suffix.lower() in images.DEPTH_SUFFIXES:
            raise InputError(f"{path}: is named like a depth map, and could replace one; end it in .json or .html")
        weights.require_apart(model, path)


def run_eval(args: Namespace) -> None:
    """`depthjax eval`."""
    from depthjax.evaluation import api, report

    options = ("split", "truth", "truth_type", "median_scaling", "depth_scale", "split_dir")
    if args.predictions and (args.best or args.model_class or args.iterations is not None):
        raise InputError("--best, --model-class and --iterations go with --model, and not with --predictions")
    _check_result_files([out for out in (args.json, args.report) if out], args.model)
    subject = args.predictions or _model(args)
    evaluation = api.plan(subject, args.data, args.protocol, **{name: getattr(args, name) for name in options})
    print(result := evaluation.run())
    if args.json:
        files.write_json(args.json, result.to_json())
    if args.report:
        files.write_whole(args.report, report.html_report(evaluation, result))


def run_compare(args: Namespace) -> None:
    """`depthjax compare`."""
    from depthjax.evaluation import Result, comparison

    print(comparison.comparison_text(comparison.compare(*map(Result.read, args.results))))


def run_predict(args: Namespace) -> None:
    """`depthjax predict`."""
    options = {name: getattr(args, name) for name in ("focal_px", "fov_deg", "known", "png_scale", "max_uncertainty")}
    outcomes = depthjax.inference.predict_files(_model(args), args.inputs, args.out, formats=args.format, **options)
    if records := [outcome.record for outcome in outcomes if outcome.record]:
        print(f"Wrote depth for {len(records)} of {len(outcomes)} inputs to {args.out}; units: {records[0]['units']}.")
    # The focal length matters little if the output is relative, or its scale was fitted.
    scaled = [record for record in records if record["units"] == "metres" and not args.known]
    for source, count in collections.Counter(record["focal_source"] for record in scaled).items():
        print(f"The focal length of {count} came from {_FOCAL_SOURCES[source]}.")
    if failed := [str(outcome.source) for outcome in outcomes if outcome.error]:
        raise InputError(f"failed on {abridge(failed)}")


def run_export(args: Namespace) -> None:
    """`depthjax export`."""
    from depthjax.inference.exporting import export, natural_size
    from depthjax.storage import weights

    model = _model(args)
    weights.require_apart(args.model, args.out)
    size = args.size or natural_size(model)
    difference = export(model, args.format, args.out, size=size)
    print(f"Wrote {args.out}. Its depth differs from the model's by at most {difference:.1e}, relative.")
    if args.format != "safetensors":
        print(f"It takes uint8 images [batch, {size[0]}, {size[1]}, 3] and float32 focal lengths in pixels [batch].")
    print("Its depth is in metres." if model.metric else "Its depth is relative, as the model never saw metres.")
