"""Sampling in proportion to priority (Schaul et al., 2016)."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchtrace.replay.frames import Indices

# A wide tree is shallow, and each of its levels costs one round of NumPy calls.
_BRANCHES = 32
_SMALLEST = 1e-12


class Priorities:
    """A tree of sums over the ring's steps, and one of maxima, which gives new steps their priority.

    A parent is always recomputed from its children, so rounding never builds up or favours an empty slot.
    """

    def __init__(self, capacity: int, exponent: float) -> None:
        self._capacity, self._exponent = capacity, exponent
        sizes = [capacity]
        while len(sizes) == 1 or sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _BRANCHES))
        self._sums = [np.zeros(size + -size % _BRANCHES) for size in sizes]
        self._maxima = [self._sums[0], *map(np.zeros_like, self._sums[1:])]
        self._known = 0

    def sample(self, count: int, added: int, generator: np.random.Generator) -> tuple[Indices, NDArray[Any]]:
        """Step numbers, and masses in proportion to their probabilities."""
        self._admit(added)
        nodes = np.zeros(count, np.int64)
        draws = generator.random((len(self._sums) - 1, count, 1))
        for level, draw in zip(self._sums[-2::-1], draws, strict=True):
            bounds = level.reshape(-1, _BRANCHES).take(nodes, 0).cumsum(1)
            nodes = nodes * _BRANCHES + (bounds > draw * bounds[:, -1:]).argmax(1)
        oldest = max(added - self._capacity, 0)
        return oldest + (nodes - oldest) % self._capacity, self._sums[0].take(nodes)

    def update(self, steps: Indices, priorities: NDArray[Any], added: int) -> None:
        """Steps that have been overwritten since they were sampled are passed over."""
        self._admit(added)
        live = steps >= added - self._capacity
        self._set(
            steps[live] % self._capacity, np.maximum(np.abs(priorities[live]), _SMALLEST) ** self._exponent
        )

    def state_dict(self) -> dict[str, Any]:
        return {"masses": torch.from_numpy(self._sums[0][: self._capacity]), "known": self._known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set(np.arange(self._capacity), state["masses"].numpy())
        self._known = state["known"]

    def _admit(self, added: int) -> None:
        """Give the steps added since the last call the highest priority, so that ``add`` need do nothing."""
        if added > self._known:
            steps = np.arange(max(self._known, added - self._capacity), added)
            self._set(steps % self._capacity, self._maxima[-1][0] or 1.0)
            self._known = added

    def _set(self, nodes: Indices, masses: Any) -> None:
        self._sums[0][nodes] = masses
        for depth in range(1, len(self._sums)):
            nodes = nodes // _BRANCHES
            if len(nodes) > len(self._sums[depth]):
                nodes = np.unique(nodes)
            self._sums[depth][nodes] = self._sums[depth - 1].reshape(-1, _BRANCHES).take(nodes, 0).sum(1)
            self._maxima[depth][nodes] = self._maxima[depth - 1].reshape(-1, _BRANCHES).take(nodes, 0).max(1)
