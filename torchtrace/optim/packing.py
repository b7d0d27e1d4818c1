"""Lays out per-weight state so that many small parameters cost one tensor operation, not one each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

# Above this size, copying a gradient into a shared buffer costs more than the dispatch it saves.
_LARGEST_PACKED = 1 << 15
# Compiled CUDA kernels expect every tensor to start on a 16-byte boundary.
_ALIGNMENT = 4


@dataclass
class Block:
    """One parameter and its per-weight ``state``, which has a leading dimension if there are streams."""

    params: list[Tensor]
    group: int
    streams: tuple[int, ...]
    dtype: torch.dtype
    state: dict[str, Tensor] = field(default_factory=dict)

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        """Bring a tensor for each parameter into the layout of the state."""
        return tensors[0].to(self.dtype)

    def scatter(self, tensor: Tensor) -> list[Tensor]:
        """Views of a tensor in that layout, one for each parameter."""
        return [tensor]

    def add_to_params(self, update: Tensor) -> None:
        self.params[0].add_(update)


@dataclass
class PackedBlock(Block):
    """Several parameters of one group, end to end."""

    def __post_init__(self) -> None:
        gaps = [-p.numel() % _ALIGNMENT for p in self.params[:-1]] + [0]
        self._gaps = [self.params[0].new_zeros(*self.streams, gap) if gap else None for gap in gaps]
        self._starts = [0, *accumulate(p.numel() + gap for p, gap in zip(self.params, gaps, strict=True))]
        self._update = self.params[0].new_zeros(self._starts[-1], dtype=self.dtype)
        self._updates = self.scatter(self._update)

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        pieces = []
        for tensor, param, gap in zip(tensors, self.params, self._gaps, strict=True):
            pieces.append(tensor if param.ndim == 1 else tensor.reshape(*self.streams, -1))
            if gap is not None:
                pieces.append(gap)
        return torch.cat(pieces, -1).to(self.dtype)

    def scatter(self, tensor: Tensor) -> list[Tensor]:
        return [
            tensor.narrow(-1, start, param.numel()).view(tensor.shape[:-1] + param.shape)
            for param, start in zip(self.params, self._starts, strict=False)
        ]

    def add_to_params(self, update: Tensor) -> None:
        # One copy into standing views is cheaper than making the views anew.
        self._update.copy_(update)
        torch._foreach_add_(self.params, self._updates)


def pack(groups: list[dict[str, Any]], streams: tuple[int, ...], dtype: torch.dtype) -> list[Block]:
    """Share the trainable parameters out into blocks."""
    blocks: list[Block] = []
    for index, group in enumerate(groups):
        together: dict[Any, list[Tensor]] = {}
        # A tied weight that is listed twice is still one weight.
        for param in dict.fromkeys(group["params"]):
            if param.requires_grad:
                small = param.numel() <= _LARGEST_PACKED
                together.setdefault(param.dtype if small else id(param), []).append(param)
        for params in together.values():
            blocks.append((PackedBlock if len(params) > 1 else Block)(params, index, streams, dtype))
    return blocks
