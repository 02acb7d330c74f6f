"""V2Depth: Monocular Depth Estimation via Feature-Level Virtual-View Simulation and Refinement (ACM MM 2023)."""

from depthjax.models.v2depth.model import V2Depth

__all__ = ["V2Depth"]
