"""What a run would cost, without starting it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from depthjax import runtime
from depthjax.data.batches import stack
from depthjax.training import checks, corpus, validation
from depthjax.training.placement import over_mesh
from depthjax.training.plan import Plan, describe
from depthjax.training.state import abstract_state, given_variables
from depthjax.training.step import AXIS, Inputs


@dataclasses.dataclass(frozen=True)
class Cost:
    """XLA's own figures for one step on one device."""

    parameters: int
    flops: float
    memory_bytes: int

    def __str__(self) -> str:
        return (
            f"parameters         {self.parameters:,}\n"
            f"GFLOP per device   {self.flops / 1e9:,.1f} per step\n"
            f"memory per device  {self.memory_bytes / 2**20:,.0f} MiB"
        )


def plan_for(config: ConfigDict, device_count: int) -> Plan:
    """The plan of a new run, which writes nothing."""
    checks.check_config(config, device_count)
    parts = corpus.open_parts(config)
    return Plan(config, parts, describe(config, parts))


def traced_step(plan: Plan, mesh: Mesh | AbstractMesh, *, unroll: bool = False) -> Any:
    """The training step, traced for `mesh`. An abstract mesh lets it be lowered for devices that are not here."""

    def specs(tree: Any, spec: PartitionSpec) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree)

    inputs = Inputs.of(stack([plan.training_set().row(0)] * plan.config.batch_size), plan.config)
    state = abstract_state(plan.module(), plan.config)
    return over_mesh(plan.step(unroll=unroll), mesh).trace(
        specs(state, PartitionSpec()), specs(inputs, PartitionSpec(AXIS))
    )


def memory_bytes(compiled: Any) -> int:
    """What a compiled program holds at once on a device: arguments, results and temporaries."""
    memory = compiled.memory_analysis()
    live = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return live + memory.temp_size_in_bytes


def dry_run(config: ConfigDict) -> Cost:
    """Checks the config, the data and the starting weights, and compiles the step for this machine's devices."""
    runtime.enable_compilation_cache()
    runtime.report_idle_gpu()
    plan, unroll = plan_for(config, jax.device_count()), runtime.unrolls_loops()
    validation.check_frames(plan.parts, config.validation)
    given_variables(config, abstract_state(plan.module(), config))
    traced = traced_step(plan, Mesh(np.array(jax.devices()), (AXIS,)), unroll=unroll)
    compiled = traced.lower().compile()
    parameters = sum(leaf.size for leaf in jax.tree.leaves(traced.in_avals[0][0].variables["params"]))
    # XLA counts a loop's body once.
    flops = compiled.cost_analysis()["flops"] * (1 if unroll else config.accumulate)
    return Cost(parameters, flops, memory_bytes(compiled))
