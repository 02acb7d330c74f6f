"""Training any model on any dataset, on all devices of one host or many."""

from depthjax.training.cost import dry_run
from depthjax.training.loop import train

__all__ = ["dry_run", "train"]
