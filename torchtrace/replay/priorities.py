"""Sampling in proportion to priority (Schaul et al., 2016), on NumPy arrays or tensors alike."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchtrace._arrays import FUSING, Array, put, take, where, zeros

# A wide tree is shallow, and each of its levels costs one round of calls.
_BRANCHES = 32


class Priorities(NamedTuple):
    """A tree of sums over the steps' masses, and one of maxima, which gives new steps theirs.

    A parent is always recomputed from its children, so rounding never builds up or favours an empty slot.
    """

    sums: tuple[Array, ...]
    """From the leaves up. Step s is at leaf ``s % capacity``, and leaf ``capacity`` is spare."""
    maxima: tuple[Array, ...]
    """From the leaves' parents up."""

    @classmethod
    def empty(cls, capacity: int, dtype: Any, device: torch.device | None) -> "Priorities":
        sizes = [capacity + 1]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _BRANCHES))
        sums, maxima = (
            tuple(zeros((size + -size % _BRANCHES,), dtype, device) for size in levels)
            for levels in (sizes, sizes[1:])
        )
        return cls(sums, maxima)

    @property
    def depth(self) -> int:
        return len(self.maxima)

    @property
    def highest(self) -> Any:
        """The mass for a new step."""
        return where(self.maxima[-1][0] > 0, self.maxima[-1][0], 1.0)

    def with_masses(self, nodes: Array, masses: Any) -> "Priorities":
        sums = [put(self.sums[0], nodes, masses)]
        maxima = sums.copy()
        for held_sums, held_maxima in zip(self.sums[1:], self.maxima, strict=True):
            nodes = nodes // _BRANCHES
            if len(nodes) > (parents := len(sums[-1]) // _BRANCHES):
                nodes = (
                    np.arange(parents)
                    if isinstance(nodes, np.ndarray)
                    else torch.arange(parents, device=nodes.device)
                )
            children = _children(maxima[-1], nodes)
            maxima.append(
                put(held_maxima, nodes, children.amax(1) if torch.is_tensor(children) else children.max(1))
            )
            sums.append(put(held_sums, nodes, _children(sums[-1], nodes).sum(1)))
        return Priorities(tuple(sums), tuple(maxima[1:]))

    def sample(self, draws: Array, oldest: Any, capacity: int, weight_exponent: Any) -> tuple[Array, Array]:
        """Step numbers and their importance weights, from ``[depth, count, 1]`` uniform draws."""
        nodes: Any = 0 * (draws[0, :, 0] > 1)
        for level, draw in zip(self.sums[-2::-1], draws, strict=True):
            if len(nodes) > len(level) // _BRANCHES:
                bounds = take(_running_sums(level.reshape(-1, _BRANCHES)), nodes)
            else:
                bounds = _running_sums(_children(level, nodes))
            nodes = nodes * _BRANCHES + (bounds <= draw * bounds[:, -1:]).sum(1).clip(max=_BRANCHES - 1)
        masses = take(self.sums[0], nodes)
        return oldest + (nodes - oldest) % capacity, (masses.min() / masses) ** weight_exponent


def _running_sums(masses: Array) -> Array:
    """For ``cumsum``, Inductor would call torch. This adds in order too, so an empty slot adds nothing."""
    if not (FUSING.get() and masses.is_cpu):
        return masses.cumsum(1)
    return (masses[:, :, None] * masses.new_ones(_BRANCHES, _BRANCHES).triu()).sum(1)


def _children(level: Array, nodes: Array) -> Array:
    return take(level.reshape(-1, _BRANCHES), nodes)
