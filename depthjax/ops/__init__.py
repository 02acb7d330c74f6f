"""Geometry without parameters. Every function is pure and safe under jit, vmap and grad.

Images and features are `[..., H, W, C]`; depth is `[..., H, W]`, camera z in metres. Leading axes are batch axes.
Pixel positions are (x, y), with pixel centres on integers. Camera axes are x right, y down, z forward.
"""

from depthjax.ops.cameras import Camera, Pose, pixel_grid
from depthjax.ops.deformable import deform_conv2d
from depthjax.ops.rendering import render_rows, rendering_weights, volume_render
from depthjax.ops.sampling import bilinear_sample, interpolation_matrix, sample_rows
from depthjax.ops.upsampling import convex_upsample
from depthjax.ops.warping import correlation_volume, cost_map, warp, warp_rows

__all__ = [
    "Camera",
    "Pose",
    "bilinear_sample",
    "convex_upsample",
    "correlation_volume",
    "cost_map",
    "deform_conv2d",
    "interpolation_matrix",
    "pixel_grid",
    "render_rows",
    "rendering_weights",
    "sample_rows",
    "volume_render",
    "warp",
    "warp_rows",
]
