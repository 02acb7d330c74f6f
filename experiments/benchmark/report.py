"""The results as Markdown: the targets, and then every case."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from experiments.benchmark.cases import (
    DEFORMABLE_GRID,
    DEPTH_ANYTHING,
    FIRST_STEP,
    PEAK,
    SIZES,
    TORCHVISION,
    Case,
    every_case,
    model_case,
)

Results = dict[str, dict[str, Any]]  # by case name


class Target(NamedTuple):
    """A figure computed from some cases' results, and its bound."""

    label: str
    cases: tuple[Case, ...]
    figure: Callable[..., float]
    bound: float
    at_most: bool = False

    def figures(self, results: Results) -> list[float]:
        """One for each round if the cases were compared in turns, and otherwise one."""
        found = [results[str(case)] for case in self.cases]
        if len(found) > 1 and len({case.group for case in self.cases}) == 1:
            return [self.figure(*turns) for turns in zip(*(result["turns"] for result in found), strict=True)]
        return [self.figure(*found)]


def _rate(case: Case, bound: float) -> Target:
    return Target(f"{case}, images/s", (case,), lambda r: 1000 * case.batch / r["median_ms"], bound)


def _time(case: Case, bound: float) -> Target:
    return Target(f"{case}, ms", (case,), lambda r: r["median_ms"], bound, at_most=True)


def _speedup(ours: Case, peer: Case, bound: float = 2) -> Target:
    label = f"{ours}, times as fast as {peer.subject}"
    return Target(label, (ours, peer), lambda a, b: b["median_ms"] / a["median_ms"], bound)


def _against_depth_anything(model: str, batch: int) -> Target:
    return _speedup(model_case("predict", model, batch), model_case("predict", DEPTH_ANYTHING, batch))


def _deformable(task: str) -> tuple[Case, Case]:
    return Case(task, "deform_conv2d", DEFORMABLE_GRID, 4), Case(task, TORCHVISION, DEFORMABLE_GRID, 4)


def targets(*, accelerator: bool) -> list[Target]:
    """The absolute ones are for one H100."""
    size = SIZES[1] if accelerator else SIZES[0]
    loop = Case("command", "train", size, 4), model_case("train", "v2depth_fast", 4, size)
    memory = tuple(model_case("predict", "v2depth_kitti", 1, size) for size in (SIZES[3], SIZES[1]))
    everywhere = [
        _against_depth_anything("v2depth_fast", 1),
        _speedup(*_deformable("backward")),
        Target(
            f"{loop[0]}, share of the bare step's rate",
            loop,
            lambda a, b: a["images_per_second"] * b["median_ms"] / 4000,
            0.9,
        ),
        Target(
            f"{memory[0]}, memory over that at 320x960 (at most the ratio of pixels)",
            memory,
            lambda a, b: a["program_mib"] / b["program_mib"],
            704 * 2432 / (320 * 960),
            at_most=True,
        ),
    ]
    if not accelerator:
        pipeline = (Case("pipeline", kind, SIZES[1], 4) for kind in ("stored", "pillow"))
        return [*everywhere, _speedup(*_deformable("forward")), _speedup(*pipeline, 3)]
    small, large = (model_case("train", "v2depth_kitti", batch) for batch in (4, 16))
    return [
        *everywhere,
        _against_depth_anything("v2depth_fast", 16),
        _against_depth_anything("pmpnet_kitti", 16),
        _time(model_case("predict", "v2depth_fast", 1), 0.73),
        _rate(model_case("predict", "v2depth_fast", 16), 3050),
        _time(model_case("predict", "v2depth_kitti", 1), 2.0),
        _rate(model_case("predict", "v2depth_kitti", 16), 1100),
        _rate(small, 170),
        _rate(large, 250),
        Target(f"{large}, GiB", (large,), lambda r: r["peak_mib"] / 1024, 12, at_most=True),
        _rate(model_case("predict", "pmpnet_kitti", 16), 3050),
        _rate(model_case("train", "pmpnet_kitti", 4), 300),
        _time(_deformable("backward")[0], 2.1),
        Target(f"{FIRST_STEP}, cold cache, s", (FIRST_STEP,), lambda r: r["cold_s"], 60, at_most=True),
        Target(f"{FIRST_STEP}, warm cache, s", (FIRST_STEP,), lambda r: r["seconds"], 20, at_most=True),
    ]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _with_range(figures: list[float]) -> str:
    extremes = f" ({_number(min(figures))} to {_number(max(figures))})" if len(figures) > 1 else ""
    return _number(statistics.median(figures)) + extremes


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _target_lines(results: Results, *, accelerator: bool) -> Iterator[str]:
    for target in targets(accelerator=accelerator):
        bound = f"{'at most' if target.at_most else 'at least'} {_number(target.bound)}"
        try:
            figures = target.figures(results)
        except KeyError:
            yield _line(target.label, bound, "unmeasured", "")
        else:
            met = [figure <= target.bound if target.at_most else figure >= target.bound for figure in figures]
            verdict = "met" if all(met) else "unclear" if any(met) else "missed"
            yield _line(target.label, bound, _with_range(figures), verdict)


def _against_peer(case: Case, results: Results) -> str:
    try:
        return _with_range(_speedup(case, case.group).figures(results)) if case != case.group else ""
    except KeyError:
        return ""


def _case_line(case: Case, results: Results, peak: float | None) -> str:
    if "error" in (result := results[str(case)]):
        return _line(str(case), "failed", *[""] * 7)
    median, rate, share = result.get("median_ms"), result.get("images_per_second"), ""
    time = "not run"
    if median:
        time, rate = (
            f"{_number(median)} ({_number(result['q1_ms'])} to {_number(result['q3_ms'])})",
            1000 * case.batch / median,
        )
        share = f"{result['gflop'] / median / peak:.0%}" if peak and result.get("gflop") else ""
    elif "seconds" in result:
        time = _number(1000 * result["seconds"])
    compiling = max(result["cold_s"] - result["seconds"], 0) if "cold_s" in result else result.get("compile_s")
    compiled = "under " * bool(compiling and result.get("compiled_together")) + _number(compiling)
    sizes = map(_number, (result.get("peak_mib"), result.get("program_mib"), result.get("gflop") or None))
    return _line(str(case), time, _against_peer(case, results), _number(rate), compiled, *sizes, share)


def markdown(results: Results, *, accelerator: bool) -> str:
    """Both tables."""
    best = results.get(str(PEAK), {})
    peak = best["gflop"] / best["median_ms"] if "median_ms" in best else None
    columns = (
        *("Case", "ms: median (quartiles)", "Times as fast as the peer (range)", "Images/s", "Compile, s"),
        *("Peak MiB", "Program MiB", "GFLOP", "Of peak"),
    )
    return "\n".join(
        [
            *(_line("Target", "Bound", "Measured (range of the rounds)", ""), _line(*["---"] * 4)),
            *_target_lines(results, accelerator=accelerator),
            *("", _line(*columns), _line(*["---"] * len(columns))),
            *(_case_line(case, results, peak) for case in every_case() if str(case) in results),
            "",
        ]
    )
