"""All of a model's weights as one vector, without the cost of putting them end to end."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def _operator(function: Callable[..., Any]) -> Callable[..., "Vector"]:
    return lambda *args: each(function, *args)


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Vector"], ...]:
    return _operator(function), _operator(lambda right, left: function(left, right))


class Vector:
    """Acts as the flat tensor that its ``parts`` would make, under every torch function and method."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator(operator.neg), _operator(abs), _operator(operator.invert)

    def __matmul__(self, other: "Vector") -> Tensor:
        return (self * other).sum()

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule cannot branch on a vector: use torch.where")

    def __getattr__(self, name: str) -> Any:
        member = getattr(Tensor, name)
        if callable(member):
            return lambda *args, **kwargs: self.__torch_function__(member, (), (self, *args), kwargs)
        return _on_the_whole(operator.attrgetter(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if (name.endswith("_") and not name.endswith("__")) or "out" in kwargs or kwargs.get("inplace"):
            raise TypeError(f"a rule must change nothing in place, as {name} would")
        if name == "sum" and len(args) == 1 and not kwargs:
            return functools.reduce(operator.add, [part.sum() for part in args[0].parts])
        return (each if _is_elementwise(name) else _on_the_whole)(function, *args, **kwargs)


def each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Vector:
    """Apply an elementwise function part by part."""

    def part(value: Any, index: int) -> Any:
        return value.parts[index] if isinstance(value, Vector) else value

    count = next(len(arg.parts) for arg in (*args, *kwargs.values()) if isinstance(arg, Vector))
    return Vector(
        [
            function(*[part(arg, k) for arg in args], **{key: part(arg, k) for key, arg in kwargs.items()})
            for k in range(count)
        ]
    )


def parts_like(value: Any, like: Sequence[Tensor]) -> list[Tensor]:
    """A tensor in the shape of each of ``like``. A number stands for a vector that is full of it."""
    parts = value.parts if isinstance(value, Vector) else [value] * len(like)
    return [
        part if isinstance(part, Tensor) and part.shape == other.shape else torch.zeros_like(other) + part
        for part, other in zip(parts, like, strict=True)
    ]


def pack(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def unpack(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([part.numel() for part in like])
    return [piece.view(part.shape) for piece, part in zip(pieces, like, strict=True)]


def _on_the_whole(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Slower than ``each``, but right for any function."""
    vectors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Vector)]
    if not vectors:
        raise TypeError(f"a rule cannot give {function.__name__} a list of vectors")
    # The parts of a group's own option are single numbers.
    like = max((v.parts for v in vectors), key=lambda parts: sum(torch.as_tensor(p).numel() for p in parts))

    def whole(value: Any) -> Any:
        return pack(parts_like(value, like)) if isinstance(value, Vector) else value

    result = function(*map(whole, args), **{key: whole(value) for key, value in kwargs.items()})
    is_vector = isinstance(result, Tensor) and result.shape == (sum(part.numel() for part in like),)
    return Vector(unpack(result, like)) if is_vector else result


@functools.cache
def _is_elementwise(name: str) -> bool:
    operation = getattr(torch.ops.aten, name, None)
    if not isinstance(operation, torch._ops.OpOverloadPacket) or name in ("max", "min", "equal"):
        return False
    return any(torch.Tag.pointwise in getattr(operation, kind).tags for kind in operation.overloads())
