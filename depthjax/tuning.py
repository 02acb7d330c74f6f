"""XLA's options for a program that runs again and again on one NVIDIA GPU."""

import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.extend

from depthjax.ops.devices import cuda_capability

log = logging.getLogger(__name__)
_IN_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"  # XLA's default
OPTIONS = {
    # Each of Triton's candidates has to be compiled and timed, and they gain a few percent at most.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# Otherwise each convolution ends a CUDA graph, and the device waits for the host to launch the next.
ONE_GRAPH = {"xla_gpu_enable_command_buffer": f"{_IN_GRAPHS},CONVOLUTION"}
FELL_BACK = "using XLA's default options, which are slower"

with jax.core.eval_context():
    _UNTRANSFORMED = jax.extend.core.get_opaque_trace_state()


class _Tuned:
    """Stands in for a compiled function, and goes back to it if the options fail.

    Not every cuDNN kernel can join a graph, and XLA may drop an option in any release. A `rehearsal` runs first at each
    shape, and is then what it goes back to.
    """

    def __init__(self, plain: Any, options: dict[str, Any], donate_first: bool, rehearsal: Any = None) -> None:
        self._plain, self._donates, self._rehearsal = plain, donate_first, rehearsal
        self._tuned = jax.jit(plain, donate_argnums=(0,) * donate_first, compiler_options=options)
        self._by_shapes: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.lower = self._tuned.lower

    def __call__(self, first: Any, *rest: Any) -> Any:
        if jax.extend.core.get_opaque_trace_state() != _UNTRANSFORMED:  # Only the outermost jit takes options.
            return self._plain(first, *rest)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(rest))
        if shapes in self._by_shapes:
            return self._by_shapes[shapes](first, *rest)
        if self._rehearsal:
            jax.block_until_ready(self._rehearsal(first, *rest))
        try:
            spare = jax.device_put(first, may_alias=False) if self._donates else first
            result, self._by_shapes[shapes] = jax.block_until_ready(self._tuned(spare, *rest)), self._tuned
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            fallback = self._rehearsal or self._plain
            result, self._by_shapes[shapes] = fallback(first, *rest), fallback
            log.warning(f"{FELL_BACK}, after: {str(error).splitlines()[0]}")
        return result


def _unless_set(options: dict[str, Any]) -> dict[str, Any]:
    """Those that XLA_FLAGS leaves open, and none without an NVIDIA GPU."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags} if cuda_capability() else {}


def tuned(function: Any, *, donate_first: bool = False) -> Any:
    """A jitted or pmapped function of weights and then arrays, with the `OPTIONS`."""
    return _Tuned(function, options, donate_first) if (options := _unless_set(OPTIONS)) else function


def as_one_graph(function: Any) -> Any:
    """`tuned` for the least latency, at the price of compiling twice.

    cuDNN may allocate when it first builds a kernel, which CUDA forbids while it records a graph. XLA's search builds
    them all beforehand, but a cached program skips that, so the program runs once with its convolutions outside.
    """
    if not _unless_set(ONE_GRAPH):
        return tuned(function)
    return _Tuned(function, _unless_set(OPTIONS | ONE_GRAPH), False, rehearsal=tuned(function))
