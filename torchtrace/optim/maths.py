"""The arithmetic that step rules are written in.

A rule may use any torch function. One that keeps to ``+ - * /``, ``abs`` and the functions here can also
be written out as the CPU's kernel.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from torchtrace.optim.kernel.expression import Expression, GroupOption
from torchtrace.optim.vector import Vector, each


class Value(Protocol):
    """A number, or a vector with an entry for each of the model's weights."""

    def __add__(self, other: Any, /) -> "Value": ...
    def __radd__(self, other: Any, /) -> "Value": ...
    def __sub__(self, other: Any, /) -> "Value": ...
    def __rsub__(self, other: Any, /) -> "Value": ...
    def __mul__(self, other: Any, /) -> "Value": ...
    def __rmul__(self, other: Any, /) -> "Value": ...
    def __truediv__(self, other: Any, /) -> "Value": ...
    def __rtruediv__(self, other: Any, /) -> "Value": ...
    def __neg__(self) -> "Value": ...
    def __abs__(self) -> "Value": ...


def first_group(option: Value) -> Value:
    """The first group's ``lr``, ``gamma`` or ``lam``, for state that all the groups share."""
    if isinstance(option, GroupOption):
        return option.first
    return option.parts[0] if isinstance(option, Vector) else option


def _elementwise(on_tensors: Any, source: str, on_floats: Any = None) -> Callable[..., Value]:
    """One function for rules, from its spelling for tensors and as source for one weight."""

    def function(*args: Any) -> Value:
        if any(isinstance(arg, Vector) for arg in args):
            return each(function, *args)
        if any(isinstance(arg, Expression) for arg in args):
            return Expression(source, *args)
        tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        if tensor is None and on_floats:
            return on_floats(*args)
        return on_tensors(torch.as_tensor(args[0]), *args[1:])

    return function


sqrt = _elementwise(torch.sqrt, "sqrt({0})", math.sqrt)
maximum = _elementwise(torch.clamp_min, "{0} if {0} > {1} else {1}", max)
minimum = _elementwise(torch.clamp_max, "{0} if {0} < {1} else {1}", min)
lerp = _elementwise(torch.lerp, "{0} + ({1} - {0}) * {2}", lambda a, b, share: a + (b - a) * share)
nonzero_or = _elementwise(lambda a, b: torch.where(a != 0, a, b), "{0} if {0} else {1}")
zero_where = _elementwise(lambda a, flag: torch.where(torch.as_tensor(flag), 0, a), "real(0) if {1} else {0}")


def total(vector: Any) -> Value:
    """The sum over every weight of every group."""
    return vector.sum()


def inner(left: Value, right: Value) -> Value:
    """⟨left, right⟩ over every weight of every group."""
    return total(left * right)


def running_mean(mean: Value, sample: Value, count: Value) -> Value:
    """A bias-corrected exponential average, given ``count`` ← β · count + 1."""
    return lerp(mean, sample, 1 / count)
