"""Networks with memory: ``outputs, memory = network(obs, memory)``.

A memory is a tensor, or dicts and tuples of them, with the batch first. An episode starts from zeros.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtrace._nest import Nest, leaves, map_leaves, with_leaves


class Recall(NamedTuple):
    """An observation, and each network's memory from before it. It goes wherever an observation does."""

    obs: Nest
    memory: dict[str, Nest]


class Restarts(NamedTuple):
    """Asks for a whole sequence, ``[B, T, ...]``. Before each flagged step, the memory becomes ``fresh``."""

    flags: Tensor | None = None
    fresh: Nest = None


def has_memory(module: nn.Module | type[nn.Module]) -> bool:
    return "memory" in inspect.signature(module.forward).parameters


def replaced(memory: Nest, flags: Tensor, fresh: Nest = None) -> Nest:
    """With the flagged rows taken from ``fresh``, or made zero."""

    def choose(held: Tensor, new: Any = 0) -> Tensor:
        return torch.where(flags.view(-1, *[1] * (held.ndim - 1)), new, held)

    return map_leaves(choose, memory) if fresh is None else map_leaves(choose, memory, fresh)


def unroll(step: Callable[..., Any], inputs: Nest, memory: Nest, restarts: Restarts) -> tuple[Tensor, Nest]:
    outputs, columns = [], [leaf.unbind(1) for leaf in leaves(inputs)]
    for time, parts in enumerate(zip(*columns, strict=True)):
        if restarts.flags is not None:
            memory = replaced(memory, restarts.flags[:, time], restarts.fresh)
        output, memory = step(with_leaves(inputs, list(parts)), memory)
        outputs.append(output)
    return torch.stack(outputs, 1), memory


class GRU(nn.Module):
    """The gated recurrent unit of Cho et al. (2014), as in torch, with Tallec & Ollivier's start.

    Its update gates begin with time constants from 1 to ``longest`` steps.
    """

    def __init__(self, inputs: int, units: int, longest: float) -> None:
        super().__init__()
        self.size, self.project, self.loop = units, nn.Linear(inputs, 3 * units), nn.Linear(units, 3 * units)
        with torch.no_grad():
            self.project.bias[units : 2 * units] = math.log(longest) * torch.rand(units)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.recur(self.project(x), memory)

    def recur(self, projected: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        memory = projected.new_zeros(len(projected), self.size) if memory is None else memory
        new, old = projected.chunk(3, -1), self.loop(memory).chunk(3, -1)
        reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        memory = (new[2] + reset * old[2]).tanh().lerp(memory, keep)
        return memory, memory


class Recurrent(nn.Module):
    """The head sees the features beside the cell's outputs, so what needs no memory is learned as without."""

    def __init__(self, encoder: nn.Module, cell: Any, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.cell, self.head = encoder, cell, head

    def forward(
        self, obs: Nest, memory: Nest = None, restarts: Restarts | None = None
    ) -> tuple[Tensor, Nest]:
        if restarts is None:
            features = self.encoder(obs)
            recalled, memory = self.cell(features, memory)
            return self.head(torch.cat([features, recalled], -1)), memory
        shape = leaves(obs)[0].shape[:2]
        features = self.encoder(map_leaves(lambda leaf: leaf.flatten(0, 1), obs))
        projected = self.cell.project(features).unflatten(0, shape)
        recalled, memory = unroll(self.cell.recur, projected, memory, restarts)
        return self.head(torch.cat([features, recalled.flatten(0, 1)], -1)).unflatten(0, shape), memory


class WithHead(nn.Sequential):
    """A network with memory, and then a layer without."""

    def forward(self, obs: Nest, memory: Nest = None) -> tuple[Tensor, Nest]:
        outputs, memory = self[0](obs, memory)
        return self[1](outputs), memory
