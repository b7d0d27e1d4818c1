"""Lets a step rule treat all the weights of a model as one vector."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor


def _elementwise(function: Callable[..., Any], *args: Any, **kwargs: Any) -> "Blocks":
    count = next(len(arg.parts) for arg in args if isinstance(arg, Blocks))
    columns = [arg.parts if isinstance(arg, Blocks) else [arg] * count for arg in args]
    return Blocks([function(*row, **kwargs) for row in zip(*columns, strict=True)])


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Blocks"], ...]:
    return (lambda a, b: _elementwise(function, a, b)), (lambda a, b: _elementwise(function, b, a))


class Blocks:
    """A vector held in several tensors. Arithmetic and elementwise ``torch`` functions act on each."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> "Blocks":
        return _elementwise(function, *args, **(kwargs or {}))

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)


def join(parts: Sequence[Any]) -> Tensor:
    """One vector from its blocks. It is typed as a tensor because rules treat it as one."""
    return parts[0] if len(parts) == 1 else cast(Tensor, Blocks(parts))


def split(vector: Any) -> Sequence[Any]:
    return vector.parts if isinstance(vector, Blocks) else [vector]


def total(vector: Tensor) -> Tensor:
    """The sum over every weight of every group."""
    return reduce(operator.add, [part.sum() for part in split(vector)])


def inner(left: Tensor, right: Tensor) -> Tensor:
    """⟨left, right⟩ over every weight of every group."""
    return total(torch.mul(left, right))
