"""The arithmetic that step rules are written in.

One definition of a rule then serves tensors (compiled, on a device, or mapped over streams) and the
expressions that a CPU kernel is written from, and treats all of a model's weights as one vector.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from torchtrace.optim.expression import Expression, GroupOption

Value = Any
"""A number, or a vector with an entry for each weight. Both take ``+ - * /`` and ``abs``."""


def _each(function: Callable[..., Any], *args: Any) -> "Blocks":
    count = next(len(arg.parts) for arg in args if isinstance(arg, Blocks))
    return Blocks(list(map(function, *[a.parts if isinstance(a, Blocks) else [a] * count for a in args])))


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Blocks"], ...]:
    return (lambda a, b: _each(function, a, b)), (lambda a, b: _each(function, b, a))


class Blocks:
    """A vector held in several pieces."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> "Blocks":
        return _each(function, *args)

    def __neg__(self) -> "Blocks":
        return _each(operator.neg, self)

    def __abs__(self) -> "Blocks":
        return _each(abs, self)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)


def join(parts: Sequence[Any]) -> Value:
    return parts[0] if len(parts) == 1 else Blocks(parts)


def split(vector: Value) -> Sequence[Any]:
    return vector.parts if isinstance(vector, Blocks) else [vector]


def first_group(option: Value) -> Value:
    """The first group's ``lr``, ``gamma`` or ``lam``, for state that all the groups share."""
    return option.first if isinstance(option, GroupOption) else split(option)[0]


def elementwise(on_tensors: Any, source: str, on_floats: Any = None) -> Callable[..., Value]:
    """One function for rules, from its spelling for tensors and as source for one weight."""

    def function(*args: Value) -> Value:
        if isinstance(args[0], Blocks):
            return _each(function, *args)
        if any(isinstance(arg, Expression) for arg in args):
            return Expression(source, *args)
        return (on_floats if on_floats and isinstance(args[0], float) else on_tensors)(*args)

    return function


sqrt = elementwise(torch.sqrt, "sqrt({0})", math.sqrt)
maximum = elementwise(torch.clamp_min, "{0} if {0} > {1} else {1}", max)
minimum = elementwise(torch.clamp_max, "{0} if {0} < {1} else {1}", min)
lerp = elementwise(torch.lerp, "{0} + ({1} - {0}) * {2}", lambda a, b, share: a + (b - a) * share)
nonzero_or = elementwise(lambda a, b: torch.where(a != 0, a, b), "{0} if {0} else {1}")
zero_where = elementwise(lambda a, flag: torch.where(torch.as_tensor(flag), 0, a), "real(0) if {1} else {0}")


def total(vector: Value) -> Value:
    """The sum over every weight of every group."""
    return reduce(operator.add, [part.sum() for part in split(vector)])


def inner(left: Value, right: Value) -> Value:
    """⟨left, right⟩ over every weight of every group."""
    return total(left * right)


def running_mean(mean: Value, sample: Value, count: Value) -> Value:
    """A bias-corrected exponential average, given ``count`` ← β · count + 1."""
    return lerp(mean, sample, 1 / count)
