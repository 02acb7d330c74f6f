"""Telling one set of weights from another."""

import zlib
from typing import Any

import jax
import numpy as np


def checksum(tree: Any) -> int:
    """The CRC-32 of all arrays."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total
