"""Chooses how each step of an optimizer is carried out. All the ways run the same rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtrace.compile import CompileMode
from torchtrace.optim import distributed
from torchtrace.optim.device import DeviceEngine
from torchtrace.optim.fused import FusedUpdate
from torchtrace.optim.host import HostEngine
from torchtrace.optim.layout import Layout
from torchtrace.optim.rule import Flag, Rule
from torchtrace.optim.signal import PlainReader, Signal, SignalReader


class Engines:
    def __init__(
        self,
        layout: Layout,
        rule: Rule,
        groups: Any,
        streams: tuple[int, ...],
        *,
        shared: bool,
        compile: CompileMode,
    ) -> None:
        self._rule, self._groups, self._shared = rule, groups, shared
        dutch = groups[0]["trace"] == "dutch"
        self.device = DeviceEngine(layout, streams, shared=shared)
        self._reader, self._plain_reader = (
            kind(layout, streams, dutch=dutch) for kind in (SignalReader, PlainReader)
        )
        self._is_simple = not streams and layout.device.type == "cpu"
        if self._is_simple:
            self._fused = FusedUpdate(layout, self.device, rule, groups, compile)
            self._eager = HostEngine(layout) if HostEngine.suits(layout) else self.device

    @property
    def reader(self) -> SignalReader:
        is_plain = self._is_simple and not torch.compiler.is_compiling()
        return (
            self._plain_reader
            if is_plain and not (self._shared and distributed.has_peers())
            else self._reader
        )

    def update(self, signal: Signal, grads: Mapping[Tensor, Tensor] | None, scale: Any, skip: Flag) -> None:
        with torch.set_grad_enabled(False):
            if isinstance(signal.td_error, Tensor):
                self.device.update(self._rule, self._groups, signal, grads, scale, skip)
            elif skip is False and scale is None and self._fused.is_due():
                self._fused(signal, grads)
            else:
                self._eager.update(self._rule, self._groups, signal, grads, scale, skip)
