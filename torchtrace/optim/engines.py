"""Chooses how each step of an optimizer is carried out. Both engines run the same rule."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtrace.compile import CompileMode, tape
from torchtrace.compile.step import give_up
from torchtrace.optim import distributed
from torchtrace.optim.device import DeviceEngine
from torchtrace.optim.kernel import KernelEngine
from torchtrace.optim.layout import Layout
from torchtrace.optim.rule import Flag, NonFiniteError, Rule
from torchtrace.optim.signal import PlainReader, Signal, SignalReader


class Engines:
    def __init__(
        self, layout: Layout, rule: Rule, groups: Any, *, shared: bool, compile: CompileMode
    ) -> None:
        self._layout, self._rule, self._groups = layout, rule, groups
        self._shared, self._mode = shared, compile
        self.device = DeviceEngine(layout, shared=shared)
        self._kernel: KernelEngine | None = None
        # A kernel runs the rule's Python once, which a user's own rule may not expect.
        is_ours = getattr(rule, "__module__", "").startswith("torchtrace.")
        self._kernel_suits = (compile is True or (compile == "auto" and is_ours)) and KernelEngine.suits(
            layout
        )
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
                    return kernel.update(signal, grads, self._groups)
            elif tape.is_recording() and (kernel := self._current_kernel()):
                dense, groups = tuple(self._layout.dense_grads(grads)), tuple(self._groups)
                return tape.call_back(partial(self._update_from_tape, kernel), signal, dense, groups)
        with torch.no_grad():
            return self.device.update(self._rule, self._groups, signal, grads, scale, skip)

    def _update_from_tape(self, kernel: KernelEngine, signal: Signal, grads: Any, groups: Any) -> None:
        layout = self._layout
        if not layout.is_intact():
            raise RuntimeError("the optimizer's parameters or state have changed: call the step's reset()")
        try:
            kernel.update(signal, dict(zip(layout.params, grads, strict=True)), groups)
        except NonFiniteError:  # flagged for later, as in machine code
            layout.non_finite.fill_(True)

    def _current_kernel(self) -> KernelEngine | None:
        """Built at the first step that needs it, since a compiled step function needs none."""
        if self._kernel is None or not self._kernel.is_current():
            try:
                self._kernel = KernelEngine(self._layout, self._rule, self._groups)
            except Exception as error:
                self._kernel, self._kernel_suits = None, False
                give_up("the optimizer's rule", error, required=self._mode is True)
        return self._kernel
