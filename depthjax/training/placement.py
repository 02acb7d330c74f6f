"""Data parallelism, two ways. Both give every device the whole state and an equal share of the batch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from depthjax.training.step import AXIS, Step
from depthjax.tuning import tuned


def over_mesh(step: Step, mesh: Mesh | AbstractMesh) -> Any:
    """`step` under jit, with the state donated."""
    # With the check on, gradients of replicated values are summed for us, and the step's own psum would count twice.
    specs = PartitionSpec(), PartitionSpec(AXIS)
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return jax.jit(mapped, donate_argnums=0)


class JitPlacement:
    """Global arrays on a mesh."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices, self._mesh = devices, Mesh(np.array(devices), (AXIS,))

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.make_array_from_process_local_data(NamedSharding(self._mesh, spec), tree)

    def _mapped(self, step: Step) -> Any:
        return over_mesh(step, self._mesh)

    def map(self, step: Step) -> Any:
        """The step on all devices."""
        # With several, one whose tuned program failed would leave the others waiting for it.
        return tuned(self._mapped(step), donate_first=True) if len(self._devices) == 1 else self._mapped(step)

    def replicate(self, tree: Any) -> Any:
        """Copies host arrays to every device."""
        return self._put(jax.tree.map(np.asarray, tree), PartitionSpec())

    def shard(self, tree: Any) -> Any:
        """Divides this host's rows among its devices."""
        return self._put(tree, PartitionSpec(AXIS))

    def fetch(self, tree: Any) -> Any:
        """A host copy of replicated arrays. It stays valid after they are donated."""
        return jax.tree.map(np.array, jax.device_get(jax.tree.map(lambda x: x.addressable_data(0), tree)))


class PmapPlacement(JitPlacement):
    """Arrays with a leading axis over this host's devices."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        super().__init__([device for device in devices if device.process_index == jax.process_index()])
        self._devices = devices

    def _mapped(self, step: Step) -> Any:
        return jax.pmap(step, AXIS, donate_argnums=0, devices=self._devices)

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        return jax.device_put(tree, NamedSharding(self._mesh, spec))

    def replicate(self, tree: Any) -> Any:
        copies = jax.tree.map(lambda x: np.broadcast_to(x, (self._mesh.size, *np.shape(x))), tree)
        return self._put(copies, PartitionSpec(AXIS))

    def shard(self, tree: Any) -> Any:
        return super().shard(jax.tree.map(lambda x: x.reshape(self._mesh.size, -1, *x.shape[1:]), tree))

    def fetch(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0, ...], super().fetch(tree))


def placement(parallel: str, devices: Sequence[jax.Device] | None = None) -> JitPlacement:
    """The placement called `parallel`, by default on all devices of all hosts."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    return PmapPlacement(ordered) if parallel == "pmap" else JitPlacement(ordered)
