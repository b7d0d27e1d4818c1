"""The arithmetic that step rules are written in.

One definition of a rule then serves tensors (compiled, on a device, or mapped over streams) and NumPy
arrays with Python floats (small models on the CPU), and treats all of a model's weights as one vector.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def elementwise(on_tensors: Any, on_arrays: Any, on_floats: Any = None) -> Callable[..., Value]:
    """One function for rules, from its spelling in each library. The first argument's type decides."""
    spellings = {np.ndarray: on_arrays, float: on_floats or on_arrays}

    def function(*args: Value) -> Value:
        return spellings.get(type(args[0]), on_tensors)(*args)

    spellings[Blocks] = lambda *args: _each(function, *args)
    return function


sqrt = elementwise(torch.sqrt, np.sqrt, math.sqrt)
maximum = elementwise(torch.clamp_min, np.maximum, max)
minimum = elementwise(torch.clamp_max, np.minimum, min)
lerp = elementwise(torch.lerp, lambda start, end, share: start + (end - start) * share)
nonzero_or = elementwise(lambda a, b: torch.where(a != 0, a, b), lambda a, b: np.where(a != 0, a, b))
zero_where = elementwise(
    lambda a, flag: torch.where(torch.as_tensor(flag), 0, a), lambda a, flag: a * (not flag)
)


def total(vector: Value) -> Value:
    """The sum over every weight of every group."""
    return reduce(operator.add, [p.sum() if isinstance(p, Tensor) else float(p.sum()) for p in split(vector)])


def inner(left: Value, right: Value) -> Value:
    """⟨left, right⟩ over every weight of every group."""
    if type(left) is np.ndarray:
        return float(np.vdot(left, right))
    if isinstance(left, Blocks):
        return reduce(operator.add, map(inner, left.parts, right.parts))
    return (left * right).sum()


def running_mean(mean: Value, sample: Value, count: Value) -> Value:
    """A bias-corrected exponential average, given ``count`` ← β · count + 1."""
    return lerp(mean, sample, 1 / count)
