"""depthjax's ops, predictions and training steps, on one device, with random weights and inputs already on it."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from depthjax import config, ops, runtime
from depthjax.inference import DepthModel
from depthjax.inference.serving import framed_network
from depthjax.ops.attention import Attention
from depthjax.training import state as states
from depthjax.training.cost import memory_bytes, plan_for
from depthjax.training.placement import placement
from depthjax.training.plan import Plan
from depthjax.training.step import Inputs
from experiments.benchmark.cases import DEFORMABLE, PEAK, Case, Limits
from experiments.benchmark.timing import Figures, Ready, process_peak_mib, timed

_RNG = np.random.default_rng(0)


class Program(NamedTuple):
    """What is compiled, and what is timed."""

    function: Any  # jitted or pmapped
    arguments: tuple[Any, ...]
    caller: Callable[[Any], Callable[[], object]]  # from the compiled function, to a call that waits for it


def product_flops(jaxpr: Any) -> float:
    """Twice the multiplications in matrix products and convolutions, which is also what PyTorch counts."""
    total = 0.0
    for equation in jaxpr.eqns:
        settings, name = equation.params, equation.primitive.name
        if name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in settings["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            taps = kernel.size / kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * taps / math.prod(settings["lhs_dilation"])
        inner = sum(map(product_flops, jax.extend.core.jaxprs_in_params(settings)))
        total += inner * (settings["length"] if name == "scan" else 1)
    return total


def _op(case: Case) -> tuple[Callable[..., jax.Array], tuple[Any, ...]]:
    """An op on what a model would give it for an image of this size."""
    dtype = runtime.compute_dtype("auto")

    def array(*shape: int, dtype: Any = dtype, low: float = -1) -> np.ndarray:
        return _RNG.uniform(low, low + 2, (case.batch, *shape)).astype(dtype)

    if case == PEAK:
        return jnp.matmul, (array(*case.size), array(*case.size))
    if case.subject == "deform_conv2d":
        channels, taps, spacing = DEFORMABLE["channels"], 9 * DEFORMABLE["groups"], DEFORMABLE["dilation"]
        shapes = [(case.batch, *case.size, count) for count in (channels, 2 * taps, taps)] + [
            (3, 3, channels, channels)
        ]
        x, offsets, mask, kernel = (_RNG.normal(size=shape).astype(dtype) for shape in shapes)
        return lambda *a: ops.deform_conv2d(*a, padding=spacing, dilation=spacing), (x, offsets, kernel, mask)
    grid = case.size[0] // 8, case.size[1] // 8
    features, depth, rays = array(*grid, 128), array(*grid, dtype=np.float32, low=5), array(*grid, 32, low=0)
    camera, pose = ops.Camera.centred(grid[1] * 0.58, *grid), ops.Pose.stereo(np.full(case.batch, 0.54))
    cells = array(math.prod(grid), 64)
    return {
        "bilinear_sample": lambda: (ops.bilinear_sample, (features, ops.pixel_grid(*grid) + array(*grid, 2))),
        "warp": lambda: (lambda *a: ops.warp(*a, camera, pose)[0], (features, depth)),
        "warp_rows": lambda: (lambda *a: ops.warp_rows(*a)[0], (features, depth)),
        "cost_map": lambda: (ops.cost_map, (features, -features)),
        "correlation_volume": lambda: (lambda *a: ops.correlation_volume(*a, 32), (features, features)),
        "volume_render": lambda: (lambda d, v: ops.volume_render(d, 1.0, v)[0], (rays, array(*grid, 32, 16))),
        "render_rows": lambda: (ops.render_rows, (features, rays, array(32, dtype=np.float32, low=3))),
        "convex_upsample": lambda: (lambda *a: ops.convex_upsample(*a, 8), (depth, array(*grid, 9 * 64))),
        "attention": lambda: (lambda q, k, v: Attention.of(q, k).mix(v), (cells, cells, cells)),
    }[case.subject]()


def _op_program(case: Case) -> Program:
    function, arguments = _op(case)

    def both_passes(*values: jax.Array) -> Any:
        result, pull_back = jax.vjp(function, *values)
        return pull_back(result)

    jitted, arguments = jax.jit(both_passes if case.task == "backward" else function), jax.device_put(arguments)
    return Program(jitted, arguments, lambda compiled: lambda: jax.block_until_ready(compiled(*arguments)))


def plan_of(name: str, size: tuple[int, int], batch_size: int) -> Plan:
    """A config's plan on one generated scene."""
    source = f"synthetic:train=1,size={size[0]}x{size[1]}"
    changes = {"data.sources": (source,), "data.image_size": size, "batch_size": batch_size, "pipeline": "memory"}
    return plan_for(config.derive(name, changes), 1)


def random_state(plan: Plan) -> states.State:
    """Drawn on the host, since compiling the initialiser would take longer than most cases."""

    def draw(path: Any, leaf: Any) -> np.ndarray:
        if path[-1].key in ("scale", "var"):
            return np.ones(leaf.shape, leaf.dtype)
        return (_RNG.random(leaf.shape, leaf.dtype) - 0.5) / math.sqrt(math.prod(leaf.shape[:-1]))

    template = states.abstract_state(plan.module(), plan.config)
    return states.zeros(template).replace(variables=jax.tree.map_with_path(draw, template.variables))


def random_model(plan: Plan) -> DepthModel:
    """As `depthjax.load` would give it."""
    return DepthModel(plan.module(), jax.device_put(random_state(plan).variables), plan.description)


def _prediction(plan: Plan) -> Program:
    model, images = random_model(plan), jax.device_put(next(plan.batches(0)).image)
    function = framed_network(model.module, model.description.framing, uncertainty=False)
    arguments = model.served_weights, images, np.ones(len(images), np.float32)
    return Program(function, arguments, lambda _: lambda: model.predict_on_device(images).block_until_ready())


def _training(plan: Plan) -> Program:
    devices = placement(plan.config.parallel, jax.devices()[:1])
    step = devices.map(plan.step(unroll=runtime.unrolls_loops()))
    arguments = devices.replicate(random_state(plan)), devices.shard(Inputs.of(next(plan.batches(0)), plan.config))
    return Program(step, arguments, lambda compiled: _stepper(compiled, *arguments))


def _stepper(step: Callable[..., Any], state: Any, inputs: Any) -> Callable[[], None]:
    """Each call queues a step and waits for the one before, so that the device never idles, as in the training loop."""
    state, outcome = step(state, inputs)

    def call() -> None:
        nonlocal state, outcome
        earlier, (state, outcome) = outcome, step(state, inputs)
        jax.block_until_ready(earlier)

    return call


def _compiled(program: Program, limits: Limits, *, for_memory: bool) -> Ready:
    """Past the limit nothing runs, and a program is compiled only `for_memory`."""
    (function, arguments, caller), began = program, time.perf_counter()
    lowered, tracing = function.lower(*arguments), time.perf_counter() - began
    traced = jax.make_jaxpr(function)(*arguments)
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    figures = {"gflop": product_flops(needed) / 1e9, "trace_s": tracing}
    runs = figures["gflop"] <= limits.gflop
    if not (runs or for_memory):
        return Ready(figures)
    began = time.perf_counter()
    compiled = lowered.compile()
    figures |= {"compile_s": tracing + time.perf_counter() - began, "program_mib": memory_bytes(compiled) / 2**20}
    if not runs:
        return Ready(figures)
    began, call = time.perf_counter(), caller(compiled)
    if jax.default_backend() == "gpu":  # There the first call builds cuDNN's kernels, and may compile a rehearsal.
        call()
        figures["compile_s"] += time.perf_counter() - began
    jax.block_until_ready(jax.live_arrays())  # A training step may be queued.

    def turn() -> Figures:
        timing = timed(call, limits.seconds, limits.calls)
        jax.block_until_ready(jax.live_arrays())
        on_device = jax.devices()[0].memory_stats()
        return timing | {"peak_mib": on_device["peak_bytes_in_use"] / 2**20 if on_device else process_peak_mib()}

    return Ready(figures, turn)


def prepare(case: Case, limits: Limits) -> Ready:
    """An op or a model, compiled with an empty compilation cache."""
    build = {"predict": _prediction, "train": _training}.get(case.task)
    program = build(plan_of(case.subject, case.size, case.batch)) if build else _op_program(case)
    return _compiled(program, limits, for_memory=case.task != "train")
