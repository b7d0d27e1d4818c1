"""Runs a rule as one compiled kernel, where passes over memory cost more than anything else."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtrace.compile import CompiledStep, CompileMode
from torchtrace.optim.device import DeviceEngine
from torchtrace.optim.layout import Layout
from torchtrace.optim.rule import NonFiniteError, Rule
from torchtrace.optim.signal import Signal

# Below this size NumPy is nearly as quick. From this many weight updates on, compiling is likely to pay.
_FEWEST_WEIGHTS = 50_000
_WORK_BEFORE_COMPILING = 3e8


class FusedUpdate:
    """For one stream on the CPU. It takes over at a fixed step count, so runs repeat and resume exactly."""

    def __init__(
        self, layout: Layout, engine: DeviceEngine, rule: Rule, groups: Any, mode: CompileMode
    ) -> None:
        self._layout, self._engine, self._rule, self._groups = layout, engine, rule, groups
        weights = sum(map(torch.numel, layout.params))
        self._first_step = 0 if mode is True else _WORK_BEFORE_COMPILING / weights
        self._suits = mode is True or (mode == "auto" and weights >= _FEWEST_WEIGHTS)
        self._step, self._non_finite = layout.step.numpy(), layout.non_finite.numpy()
        # Numbers go in through a tensor, so that a scheduler does not make the kernel stale.
        self._options = [
            (group, name)
            for group in groups
            for name, value in group.items()
            if isinstance(value, float | Tensor)
        ]
        self._numbers = torch.zeros(5 + len(self._options), dtype=layout.dtype)
        self._cells = self._numbers.numpy()
        self._call = CompiledStep(self._update, mode, recompute=weights > 1 << 20)

    def is_due(self) -> bool:
        return self._suits and self._call.compiled and self._step.item() >= self._first_step

    def __call__(self, signal: Signal, grads: Mapping[Tensor, Tensor] | None) -> None:
        if not signal.active:
            return
        self._cells[:] = [*signal[:5], *[float(group[name]) for group, name in self._options]]
        self._call(*self._layout.dense_grads(grads))
        torch.autograd.graph.increment_version(self._layout.params)
        if self._non_finite:
            self._non_finite[()] = False
            raise NonFiniteError

    @torch.no_grad()
    def _update(self, *grads: Tensor) -> None:
        td_error, value, next_value, carry, done, *numbers = self._numbers
        copies = {id(group): dict(group) for group in self._groups}
        for (group, name), number in zip(self._options, numbers, strict=True):
            copies[id(group)][name] = number
        signal = Signal(td_error, value, next_value, carry, done != 0, True)
        by_param = dict(zip(self._layout.params, grads, strict=True))
        self._engine.update(self._rule, list(copies.values()), signal, by_param, None, False)
