"""Checks and converts what the caller says about one transition."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace._checks import check_range, is_readable
from torchtrace.optim.adapter.layout import Layout
from torchtrace.optim.rule import Flag, Transition


class Reader:
    def __init__(self, layout: Layout, *, dutch: bool) -> None:
        self._dtype, self._device, self._streams = layout.dtype, layout.device, layout.streams
        self._dutch = dutch

    def read(
        self, td_error: Any, value: Any, next_value: Any, carry: Any, done: Any, active: Any
    ) -> Transition:
        td_error = self.numbers("td_error", td_error)
        done = self.flags("done", done)
        carry = float(carry) if isinstance(carry, int | float) else self.numbers("carry", carry)
        if isinstance(carry, Tensor) or carry != 1:
            check_range("carry", carry, high=math.inf)
        if not self._dutch:
            return Transition(td_error, td_error, td_error, carry, done, self.flags("active", active))
        if value is None or (next_value is None and done is not True):
            raise ValueError(
                "Dutch traces need value= (td_loss has it already) and next_value=, "
                "the next step's value under today's weights"
            )
        value = self.numbers("value", value)
        next_value = self.numbers("next_value", 0.0 if done is True else next_value)
        if isinstance(done, Tensor):
            next_value = next_value.masked_fill(done, 0)
        return Transition(td_error, value, next_value, carry, done, self.flags("active", active))

    def numbers(self, name: str, given: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or self._dtype
        if isinstance(given, int | float):
            return torch.full(self._streams, given, dtype=dtype, device=self._device)
        tensor = torch.as_tensor(given, dtype=dtype, device=self._device)
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.shape == self._streams:
            return tensor
        if tensor.numel() == math.prod(self._streams):
            return tensor.reshape(self._streams)
        if self._streams:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but streams={self._streams[0]}")
        raise ValueError(
            f"{name} holds {tensor.numel()} numbers, but a trace follows one stream of experience, one step "
            f"at a time. For parallel environments, build the optimizer with streams={tensor.numel()}; "
            "for batches from replay, use torchtrace.returns with an ordinary optimizer."
        )

    def flags(self, name: str, given: Any) -> Flag:
        if isinstance(given, bool):
            return given
        if not self._streams and not isinstance(given, Tensor) and getattr(given, "size", 0) == 1:
            return bool(given)  # NumPy's flags, which need no trip to the device
        tensor = self.numbers(name, given, torch.bool)
        return bool(tensor) if not self._streams and is_readable(tensor) else tensor


class PlainReader(Reader):
    """For one stream on the CPU, where Python's own numbers and flags are far cheaper than tensors."""

    def numbers(self, name: str, given: Any, dtype: torch.dtype | None = None) -> Any:
        if type(given) is float:
            return given
        is_one = isinstance(given, np.generic) or (isinstance(given, Tensor) and given.numel() == 1)
        return float((given if is_one else super().numbers(name, given, dtype)).item())

    def flags(self, name: str, given: Any) -> bool:
        return given if type(given) is bool else bool(self.numbers(name, given))
