"""Fixed features: modules from a batch of one observation field to ``[B, size]``."""

import math

import torch
from torch import Tensor, nn

from torchtrace.spaces import Field


class Flat(nn.Module):
    """Amounts as they are."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.size = math.prod(field.shape)

    def forward(self, amounts: Tensor) -> Tensor:
        return amounts.reshape(-1, self.size)


class OneHot(nn.Module):
    """One feature for each class of each entry. Under a linear layer, it makes a table."""

    entry: Tensor
    label: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        counts = (torch.tensor(field.high).long() - torch.tensor(field.low).long() + 1).flatten()
        self.size = int(counts.sum())
        self.register_buffer("entry", torch.repeat_interleave(counts), persistent=False)
        self.register_buffer("label", torch.cat([torch.arange(count) for count in counts.tolist()]), False)

    def forward(self, indices: Tensor) -> Tensor:
        entries = indices.reshape(len(indices), -1)
        spread = entries if entries.shape[1] == 1 else entries.index_select(1, self.entry)
        return (spread == self.label).to(torch.get_default_dtype())


class Tiles(nn.Module):
    """Tile coding (section 9.5.4): ``tilings`` offset grids, each with ``tiles`` tiles across each range.

    Exactly one feature of each grid is 1. Values outside the field's bounds count as on the bound.
    """

    MAX_SIZE = 1 << 22

    low: Tensor
    scale: Tensor
    offsets: Tensor
    strides: Tensor

    def __init__(self, field: Field, tilings: int, tiles: int) -> None:
        super().__init__()
        low, high = (torch.tensor(bound, dtype=torch.float64).flatten() for bound in (field.low, field.high))
        if not (field.is_bounded and (high > low).all()):
            raise ValueError("tile coding needs a finite range for every entry of the observation")
        # An offset grid needs one more tile to cover the same range.
        self._tiles, self._cells = tiles, (tiles + 1) ** len(low)
        self.size = tilings * self._cells
        if self.size > self.MAX_SIZE:
            raise ValueError(f"tile coding {len(low)} dimensions takes more than {self.MAX_SIZE:,} features")
        axes, real = torch.arange(len(low)), torch.get_default_dtype()
        # Shifting by 1, 3, 5, … units along the axes avoids the diagonal artefacts of equal shifts.
        offsets = torch.arange(tilings).outer(2 * axes + 1) % tilings / tilings
        buffers = {"low": low.to(real), "scale": (tiles / (high - low)).to(real), "offsets": offsets}
        for name, tensor in {**buffers, "strides": (tiles + 1) ** axes}.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, amounts: Tensor) -> Tensor:
        position = ((amounts.reshape(len(amounts), 1, -1) - self.low) * self.scale).clamp(0, self._tiles)
        cell = ((position + self.offsets).long() * self.strides).sum(-1, keepdim=True)
        return (cell == torch.arange(self._cells, device=cell.device)).flatten(1).to(amounts.dtype)
