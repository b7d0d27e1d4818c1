"""Argument checks shared by the library."""

import math
from numbers import Integral

import torch
from torch import Tensor

Scalar = float | Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be read without stalling a device or breaking a trace."""
    return (
        tensor.is_cpu
        and not torch.compiler.is_compiling()
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def check_range(name: str, value: Scalar, low: float = 0.0, high: float = 1.0) -> None:
    """Refuse a number, or a readable tensor, that leaves [low, high] or is not finite."""
    if isinstance(value, Tensor):
        if not is_readable(value) or value.numel() == 0:
            return
        extremes = [float(bound) for bound in value.detach().aminmax()] if value.ndim else [value.item()]
    else:
        extremes = [value]
    for number in extremes:
        if not (low <= number <= high and math.isfinite(number)):
            bounds = f"between {low:g} and {high:g}" if high < math.inf else f"finite and at least {low:g}"
            raise ValueError(f"{name} must be {bounds}, got {number!r}")


def check_positive(name: str, value: Scalar) -> None:
    if (not isinstance(value, Tensor) or is_readable(value)) and not value > 0:
        raise ValueError(f"{name} must be positive, got {float(value)!r}")


def as_count(name: str, value: float) -> int:
    """Return a positive whole number, accepting spellings such as 1e5."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def as_horizon(n: float | None) -> int | None:
    """Return the window length, with None for an unlimited one."""
    return None if n is None or n == math.inf else as_count("n", n)
