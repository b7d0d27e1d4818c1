"""Standing tensors, which a compiled step can read without being handed anything."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves


class Mirror:
    """A copy of a nest of arrays, as ``tensors`` on a device. Other leaves are kept as they are.

    Writing through NumPy into tensors that already exist costs a fraction of making new ones.
    """

    def __init__(self, example: Nest, device: torch.device) -> None:
        def tensor(leaf: Any) -> Any:
            return (
                torch.as_tensor(leaf).to(device, copy=True) if isinstance(leaf, np.ndarray | Tensor) else leaf
            )

        self.tensors = map_leaves(tensor, example)
        self._cells = [
            (index, held.numpy() if held.is_cpu and isinstance(source, np.ndarray) else _Cell(held))
            for index, (held, source) in enumerate(zip(leaves(self.tensors), leaves(example), strict=True))
            if isinstance(held, Tensor)
        ]

    def put(self, nest: Nest) -> None:
        values = leaves(nest)
        for index, cell in self._cells:
            cell[...] = values[index]


class _Cell:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __setitem__(self, everything: Any, value: Any) -> None:
        self._tensor.copy_(torch.as_tensor(value))
