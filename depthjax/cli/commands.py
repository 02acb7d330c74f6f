"""Each command calls one function of the library. Imports are local, so that each loads only what it uses."""

import logging
from argparse import Namespace
from typing import TYPE_CHECKING

import depthjax
from depthjax import files

if TYPE_CHECKING:
    from depthjax.inference import DepthModel


def _model(args: Namespace) -> "DepthModel":
    return depthjax.load(args.model, best=args.best, model_class=args.model_class)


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
    from depthjax.data import builder, open_dataset

    dataset = builder.prepare(
        open_dataset(f"{args.dataset}:{args.source}", args.split_dir), args.data_dir, views=args.views
    )
    for name, listing in dataset.splits.items():
        split = listing()
        print(f"{name}: {len(split.frames)} of {split.expected} frames. {split.advice}")
    print(f"Use it as --data {args.dataset}:{args.data_dir}")


def run_train(args: Namespace) -> None:
    """`depthjax train`."""
    from depthjax import config, training
    from depthjax.training import hosts

    settings = config.update_from_text(config.load(args.config), args.overrides)
    given = {"data.sources": args.data, "data.split_dir": args.split_dir}
    config.update(settings, {key: value for key, value in given.items() if value})
    peers = args.coordinator, args.num_processes, args.process_id
    if args.distributed or any(value is not None for value in peers):
        hosts.connect(*peers)
        if not hosts.is_first():
            logging.getLogger("depthjax").setLevel(logging.ERROR)
    training.train(settings, args.workdir)


def run_eval(args: Namespace) -> None:
    """`depthjax eval`."""
    from depthjax.evaluation import api

    options = ("split", "truth", "truth_type", "median_scaling", "depth_scale", "split_dir")
    subject = args.predictions or _model(args)
    result = api.plan(subject, args.data, args.protocol, **{name: getattr(args, name) for name in options}).run()
    print(result)
    if args.json:
        files.write_json(args.json, result.to_json())
