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
