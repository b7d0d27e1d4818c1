"""Averages that a step function gathers without reading any value."""

import torch
from torch import Tensor


class Tally:
    def __init__(self, device: torch.device, *names: str) -> None:
        self._rows = {name: index for index, name in enumerate(names)}
        self.sums = torch.zeros(2, len(names), device=device)

    def add(self, entries: dict[str, tuple[Tensor, Tensor]]) -> None:
        """For each name: values, and a mask of the same shape that says which of them count."""
        ordered = [entries[name] for name in self._rows]
        totals = [torch.where(counted, values.detach(), 0).sum() for values, counted in ordered]
        counts = [counted.sum(dtype=self.sums.dtype) for _, counted in ordered]
        self.sums.add_(torch.stack(totals + counts).view(2, -1))

    def drain(self) -> dict[str, float]:
        """The means since the last call, for the names that had any values."""
        totals, counts = self.sums.tolist()
        self.sums.zero_()
        return {name: totals[row] / counts[row] for name, row in self._rows.items() if counts[row]}
