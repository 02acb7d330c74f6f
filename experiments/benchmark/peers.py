"""The peers in PyTorch, with random weights. Each is timed in every mode that might be its best."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from experiments.benchmark.cases import DEFORMABLE, DEPTH_ANYTHING, Case, Limits
from experiments.benchmark.timing import Figures, Ready, process_peak_mib, timed

_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _GPU else "cpu"
Modes = dict[str, Callable[[], Any]]


def _depth_anything(case: Case) -> Modes:
    import transformers

    # The default config is the small model's. Its sides must be multiples of 14.
    dtype, shape = torch.bfloat16 if _GPU else torch.float32, [round(side / 14) * 14 for side in case.size]
    model = transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig()).eval()
    model = model.to(_DEVICE, dtype).to(memory_format=torch.channels_last).requires_grad_(False)
    image = torch.randn(case.batch, 3, *shape, device=_DEVICE, dtype=dtype).to(memory_format=torch.channels_last)
    # "reduce-overhead" replays CUDA graphs.
    compiled = torch.compile(model, mode="reduce-overhead" if _GPU else None)
    call = torch.inference_mode()(lambda network: network(image).predicted_depth)
    return {"eager": lambda: call(model), "torch.compile": lambda: call(compiled)}


def _deformable(case: Case) -> Modes:
    import torchvision

    channels, taps, dilation = DEFORMABLE["channels"], 9 * DEFORMABLE["groups"], DEFORMABLE["dilation"]
    shapes = [(case.batch, count, *case.size) for count in (channels, 2 * taps, taps)] + [(channels, channels, 3, 3)]

    def mode(dtype: torch.dtype) -> Callable[[], Any]:
        arrays = [torch.randn(s, device=_DEVICE, dtype=dtype, requires_grad=case.task == "backward") for s in shapes]
        x, offsets, mask, kernel = arrays

        def call() -> Any:
            y = torchvision.ops.deform_conv2d(x, offsets, kernel, padding=dilation, dilation=dilation, mask=mask)
            return torch.autograd.grad(y, arrays, y) if case.task == "backward" else y

        return call

    # Its CUDA kernels take float16 and not bfloat16.
    return {str(dtype): mode(dtype) for dtype in ((torch.float32, torch.float16) if _GPU else (torch.float32,))}


def prepare(case: Case, limits: Limits) -> Ready:
    """Each turn gives the figures of its fastest mode."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if _GPU else "highest")
    build = _depth_anything if case.subject == DEPTH_ANYTHING else _deformable
    modes, figures = build(case), {"versions": {"torch": str(torch.__version__)}}
    if case.subject == DEPTH_ANYTHING:
        # Fake tensors carry shapes alone, and the plain form of attention is the one that the counter knows.
        fake = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with fake, plain, FlopCounterMode(display=False) as counter:
            modes["eager"]()
        figures["gflop"] = counter.get_total_flops() / 1e9
        if figures["gflop"] > limits.gflop:
            return Ready(figures)

    def call(name: str) -> float:
        began = time.perf_counter()
        modes[name]()
        if _GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    first_s = {name: call(name) for name in modes}

    def turn() -> Figures:
        timings = {name: timed(functools.partial(call, name), limits.seconds, limits.calls) for name in modes}
        medians = {name: timing["median_ms"] for name, timing in timings.items()}
        best = min(medians, key=medians.__getitem__)
        peak = torch.cuda.max_memory_allocated() / 2**20 if _GPU else process_peak_mib()
        costs = {"mode": best, "compile_s": max(first_s[best] - medians[best] / 1000, 0), "peak_mib": peak}
        return timings[best] | costs | {f"{name}_ms": median for name, median in medians.items()}

    return Ready(figures, turn)
