"""Times a config's bare training step and its prediction of one image, on one device, with random weights.

It needs no data and no TensorFlow. Inputs are on the device already, and each call is waited for.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from depthjax import config, files
from depthjax.inference.model import apply
from depthjax.training import state as states
from depthjax.training.cost import plan_for
from depthjax.training.placement import placement
from depthjax.training.plan import environment
from depthjax.training.step import Inputs


def timed(call: Callable[[], Any], repeats: int) -> dict[str, float]:
    """The first call, which compiles, and the quartiles of the next."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    quartiles = 1000 * np.quantile(seconds[1:], (0.25, 0.5, 0.75))
    return {"first_call_s": seconds[0], **dict(zip(("q1_ms", "median_ms", "q3_ms"), quartiles.tolist(), strict=True))}


def measure(name: str, batch_size: int, repeats: int) -> dict[str, Any]:
    """Prints each figure as it comes, and returns all."""
    height, width = config.load(name).data.image_size
    changes = {
        "data.sources": (f"synthetic:train=4,size={height}x{width}",),
        "backbone_weights": "",
        "pipeline": "memory",
    }
    plan = plan_for(config.derive(name, changes | {"batch_size": batch_size}), 1)
    module, devices = plan.module(), placement(plan.config.parallel, jax.devices()[:1])
    first = states.first_state(module, plan.config, states.abstract_state(module, plan.config))
    batch = next(plan.batches(0))
    result: dict[str, Any] = {"config": name, "size": [height, width], "environment": environment()}

    forward = jax.jit(lambda *arguments: apply(module, *arguments).depth)
    arguments = jax.device_put((first.variables, *jax.tree.map(lambda x: x[:1], (batch.image, batch.camera))))
    result["predict"] = timed(lambda: forward(*arguments), repeats)
    print(name, "predict one image", result["predict"], flush=True)

    step, state = devices.map(plan.step(unroll=True)), devices.replicate(first)
    inputs = devices.shard(Inputs.of(batch, 0))

    def train() -> Any:
        nonlocal state
        state, outcome = step(state, inputs)
        return outcome

    timing = timed(train, repeats)
    result["train"] = timing | {"batch_size": batch_size, "images_per_second": 1000 * batch_size / timing["median_ms"]}
    print(name, "train", result["train"], flush=True)
    return result


def main(argv: Sequence[str] | None = None) -> None:
    """The command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["v2depth_kitti"])
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--json", metavar="F")
    args = parser.parse_args(argv)
    results = [measure(name, args.batch_size, args.repeats) for name in args.configs]
    if args.json:
        files.write_json(args.json, results)


if __name__ == "__main__":
    main()
