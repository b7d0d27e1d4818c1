"""Memory for batches of images, used again once its batch has been dropped.

The allocator hands large blocks back to the system, and faulting them in again takes six times the copy.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchtrace._arrays import Array, take

_SMALLEST_BYTES = 128 << 10
# A loop holds its last batch while it draws the next, each with two observations of a few parts.
_MOST_KEPT = 8


class Spares:
    def __init__(self) -> None:
        self._blocks: list[NDArray[Any]] = []

    def __reduce__(self) -> tuple[type["Spares"], tuple[()]]:
        return Spares, ()

    def take(self, array: Array, rows: Array) -> Array:
        """As ``take``, for rows that are in range."""
        if not isinstance(array, np.ndarray) or array.nbytes * rows.size < _SMALLEST_BYTES * len(array):
            return take(array, rows)
        shape = rows.shape + array.shape[1:]
        # Every view of a block, and every tensor on it, holds a reference to it.
        counts = list(map(sys.getrefcount, [np.empty(0), *self._blocks]))
        free = [
            block for block, count in zip(self._blocks, counts[1:], strict=True) if count == counts[0] + 1
        ]
        block = next((block for block in free if (block.shape, block.dtype) == (shape, array.dtype)), None)
        if block is None:
            block = np.empty(shape, array.dtype)
            self._blocks = [block, *self._blocks[: _MOST_KEPT - 1]]
        return array.take(rows, 0, block, "clip")  # the default mode would copy through a temporary
