"""Runs a rule on NumPy views of the state, where a call to torch would cost more than its arithmetic."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace.optim.layout import Layout
from torchtrace.optim.maths import inner, join, split
from torchtrace.optim.rule import NonFiniteError, Rule, advance, group_options
from torchtrace.optim.signal import Signal

# Beyond this many weights, torch's threads and fused operations win.
_MOST_WEIGHTS = 1 << 18
# Few enough steps that hardly any of them sees a denormal.
_STEPS_BETWEEN_FLUSHES = 32


class HostEngine:
    """For one stream on the CPU."""

    @staticmethod
    def suits(layout: Layout) -> bool:
        return sum(map(torch.numel, layout.params)) <= _MOST_WEIGHTS

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blocks, self._step = layout.packed, layout.step.numpy()
        self._vectors = {name: [_flat(b.state[name]) for b in self._blocks] for name in self._blocks[0].state}
        self._joined = {name: join(parts) for name, parts in self._vectors.items()}
        self._scalars = {name: tensor.numpy() for name, tensor in layout.scalars.items()}
        # One buffer carries the gradient in, and then the update out.
        buffers = [torch.zeros_like(block.state["trace"]) for block in self._blocks]
        self._buffers = [_flat(buffer) for buffer in buffers]
        views = {
            param: view
            for block, buffer in zip(self._blocks, buffers, strict=True)
            for param, view in zip(block.params, block.scatter(buffer), strict=True)
        }
        self._views = [views[param] for param in layout.params]
        self._finfo = np.finfo(self._buffers[0].dtype)

    def update(
        self,
        rule: Rule,
        groups: Any,
        signal: Signal,
        grads: Mapping[Tensor, Tensor] | None,
        scale: Any,
        skip: Any,
    ) -> None:
        if not signal.active:
            return
        skip = bool(skip)
        torch._foreach_copy_(self._views, self._layout.dense_grads({} if skip else grads))
        grad = join(self._buffers) if scale is None else join(self._buffers) / float(scale)
        probe = (
            inner(grad, grad)
            + signal.td_error * signal.td_error
            + signal.carry
            + signal.value
            + signal.next_value
        )
        if not math.fabs(probe) < float(self._finfo.max):
            raise NonFiniteError

        state = {**self._joined, **{name: cell.item() for name, cell in self._scalars.items()}}
        options = group_options(groups, self._blocks, plain=True)
        update, state = advance(rule, grad, signal, state, options, learn=True, skip=skip)

        self._step[()] = steps = self._step.item() + 1
        for name, parts in self._vectors.items():
            for held, new in zip(parts, split(state[name]), strict=True):
                held[:] = new
                if not steps % _STEPS_BETWEEN_FLUSHES:
                    held *= abs(held) > self._finfo.tiny
        for name, cell in self._scalars.items():
            cell[()] = state[name]
        for buffer, part in zip(self._buffers, split(update), strict=True):
            buffer[:] = part
        torch._foreach_add_(self._layout.params, self._views)


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.view(-1).numpy()
