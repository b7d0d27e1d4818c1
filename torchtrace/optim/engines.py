"""Chooses how each step of an optimizer is carried out. Both engines run the same rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtrace.compile import CompileMode, give_up, tape
from torchtrace.optim import distributed
from torchtrace.optim.device import DeviceEngine
from torchtrace.optim.kernel import KernelEngine
from torchtrace.optim.layout import Layout
from torchtrace.optim.rule import Flag, Rule
from torchtrace.optim.signal import PlainReader, Signal, SignalReader


class Engines:
    def __init__(
        self, layout: Layout, rule: Rule, groups: Any, *, shared: bool, compile: CompileMode
    ) -> None:
        self._layout, self._rule, self._groups = layout, rule, groups
        self._shared, self._mode = shared, compile
        self.device = DeviceEngine(layout, shared=shared)
        self._kernel: KernelEngine | None = None
        self._kernel_suits = bool(compile) and KernelEngine.suits(layout)
        dutch = groups[0]["trace"] == "dutch"
        self._reader = self._eager_reader = SignalReader(layout, dutch=dutch)
        if self._kernel_suits and not layout.streams:
            self._eager_reader = PlainReader(layout, dutch=dutch)

    @property
    def reader(self) -> SignalReader:
        return self._reader if torch.compiler.is_compiling() else self._eager_reader

    def update(self, signal: Signal, grads: Mapping[Tensor, Tensor] | None, scale: Any, skip: Flag) -> None:
        is_ordinary = skip is False and scale is None and not (self._shared and distributed.has_peers())
        if is_ordinary and self._kernel_suits:
            if not torch.compiler.is_compiling():
                if kernel := self._current_kernel():
                    return kernel.update(signal, grads)
            elif tape.is_recording() and self._current_kernel():
                return tape.call_back(self._update_from_tape, signal, tuple(self._layout.dense_grads(grads)))
        with torch.no_grad():
            return self.device.update(self._rule, self._groups, signal, grads, scale, skip)

    def _update_from_tape(self, signal: Signal, grads: tuple[Tensor, ...]) -> None:
        self.update(signal, dict(zip(self._layout.params, grads, strict=True)), None, False)

    def _current_kernel(self) -> KernelEngine | None:
        """Built at the first step that needs it, since a compiled step function needs none."""
        if self._kernel is None or not self._kernel.is_current():
            try:
                self._kernel = KernelEngine(self._layout, self._rule, self._groups)
            except Exception as error:
                self._kernel, self._kernel_suits = None, False
                give_up("the optimizer's rule", error, required=self._mode is True)
        return self._kernel
