"""Measures speed and memory beside the peers, and writes `benchmark_DEVICE.json` and `.md`.

Each case has a fresh process, with an empty compilation cache. Results are written as they come.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from depthjax import files
from experiments.benchmark import cases, report, rounds, worker

_CPU_GFLOP = 700.0  # About five seconds on two cores.


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the names of cases; by default all")
    parser.add_argument("--targets", action="store_true", help="add the cases that this device's targets need")
    parser.add_argument("--resume", action="store_true", help="keep the cases that the JSON has from this machine")
    parser.add_argument("--together", action="store_true", help="compile all cases at once, given a core for each")
    parser.add_argument("--data", metavar="DATASET:SOURCE", help="real stereo frames for the pipeline and commands")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timed calls per case")
    parser.add_argument("--gflop", type=float, help=f"do not run larger programs; on CPU {_CPU_GFLOP:g}")
    parser.add_argument("--steps", type=int, help="of the train command; 2,000, or 16 on CPU")
    parser.add_argument("--no-tensorflow", action="store_true", help="train from memory, without TensorBoard")
    parser.add_argument("--out", type=Path, default=Path("experiments/results"))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a case failed."""
    args = _parse(argv)
    with rounds.new_process() as process:  # This one must not hold the accelerator.
        machine = process.submit(worker.machine).result()
    accelerator = machine["platform"] != "cpu"
    wanted = [case for target in report.targets(accelerator=accelerator) for case in target.cases if args.targets]
    wanted += cases.matching(args.patterns or ([] if args.targets else [""]))
    if not wanted:
        raise SystemExit(f"no case matches; names look like {str(cases.model_case('predict', 'v2depth_fast', 1))!r}")
    path, results = args.out / f"benchmark_{machine['platform']}.json", {}
    if args.resume and path.exists():
        if (stored := files.read_json(path))["machine"] != machine:
            raise SystemExit(f"{path} is from another machine or other versions; leave out --resume")
        results = {name: result for name, result in stored["results"].items() if "error" not in result}
    options = {"pipeline": "memory", "tensorboard": False} if args.no_tensorflow else {}
    training = worker.Training(args.data, args.steps or (2000 if accelerator else 16), options)
    with tempfile.TemporaryDirectory() as scratch:
        limits = cases.Limits(args.seconds, args.gflop or (math.inf if accelerator else _CPU_GFLOP), Path(scratch))
        loads = cases.loads(cases.groups_to_run([cases.PEAK, *wanted], results), together=args.together)
        for measured in (group for load in loads for group in rounds.measure(load, limits, training)):
            for name, figures in measured.items():
                results[name] = figures
                print(name, figures, flush=True)
            files.write_json(path, {"machine": machine, "results": results})
            files.write_whole(path.with_suffix(".md"), report.markdown(results, accelerator=accelerator).encode())
    print(report.markdown(results, accelerator=accelerator))
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
