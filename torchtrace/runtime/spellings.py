"""How a tape carries out each operation. On small tensors, NumPy takes a fraction of torch's time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtrace.runtime.effects import memory

Call = Callable[[], Any]

_EXACT_IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.bool)


def spell(operation: Any, args: Any, kwargs: Any, result: Any) -> list[Call]:
    """Calls that do ``operation(*args, **kwargs)`` again, into the tensors of ``result``."""
    name = operation.overloadpacket.__name__.removesuffix("_")
    tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
    if name in _SPELLINGS and all(t.is_cpu and t.dtype in _EXACT_IN_NUMPY and t.numel() for t in tensors):
        options = {key: value for key, value in kwargs.items() if key not in _SHOWN_BY_THE_RESULT}
        try:
            return _SPELLINGS[name](result, *args, **options)
        except (TypeError, RuntimeError):  # an overload, option or tensor that the spelling does not cover
            pass
    call = partial(operation._op, *args, **kwargs)
    if memory(result) <= memory((args, kwargs)):
        return [call]
    if isinstance(result, Tensor):
        return [lambda: result.copy_(call())]
    return [lambda: [held.copy_(new) for held, new in zip(result, call(), strict=True) if held is not None]]


def _array(value: Any, out: Tensor, dtype: torch.dtype) -> np.ndarray:
    """An operand without the axes that ``out`` has only one entry on, since plain shapes are quickest."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=dtype).numpy()
    return value.view(()).numpy() if value.numel() == 1 else value.expand_as(out).squeeze().numpy()


def _ufunc(function: np.ufunc) -> Callable[..., list[Call]]:
    def spelling(out: Tensor, *operands: Any) -> list[Call]:
        dtype = torch.result_type(*operands) if out.dtype == torch.bool and len(operands) == 2 else out.dtype
        # NumPy promotes mixed types by other rules, which agree only for flags.
        dtypes = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
        if (
            len(operands) != function.nin
            or dtypes | {torch.bool} != {dtype, torch.bool}
            or dtype not in dtypes
        ):
            raise TypeError
        return [partial(function, *[_array(v, out, dtype) for v in operands], out=out.squeeze().numpy())]

    return spelling


def _copy(out: Tensor, source: Any) -> list[Call]:
    return [partial(out.squeeze().numpy().__setitem__, ..., _array(source, out, out.dtype))]


def _fill_where(out: Tensor, mask: Tensor, source: Any) -> list[Call]:
    target, values, flags = (
        out.squeeze().numpy(),
        _array(source, out, out.dtype),
        _array(mask, out, mask.dtype),
    )
    if flags.ndim == 0:
        return [lambda: flags and target.__setitem__(..., values)]
    return [partial(np.copyto, target, values, "unsafe", flags)]


def _reduction(function: Any, in_torch: Any) -> Callable[..., list[Call]]:
    def spelling(out: Tensor, source: Tensor, dims: Any = None, keepdim: bool = False) -> list[Call]:
        if source.numel() == out.numel():
            return _copy(out, source.view(out.shape))
        axes = tuple(dim % source.ndim for dim in dims or range(source.ndim))
        # Along a short last axis NumPy is slow, and along a long other one it loses precision.
        if source.numel() > 256:
            return [partial(in_torch, source, axes, keepdim, out=out)]
        calls: list[Call] = [
            partial(function.reduce, source.numpy(), axes, out.numpy().dtype, out.numpy(), keepdim)
        ]
        return calls + (
            _ufunc(np.divide)(out, out, source.numel() // out.numel()) if in_torch is torch.mean else []
        )

    return spelling


def _steps(*steps: tuple[Any, ...]) -> list[Call]:
    return [call for function, *operands in steps for call in _ufunc(function)(*operands)]


def _clamp(out: Tensor, source: Tensor, low: Any = None, high: Any = None) -> list[Call]:
    if low is None:
        return _steps((np.minimum, out, source, high))
    return _steps((np.maximum, out, source, low), *([] if high is None else [(np.minimum, out, out, high)]))


def _add_scaled(function: np.ufunc) -> Callable[..., list[Call]]:
    def spelling(out: Tensor, start: Tensor, left: Tensor, right: Tensor) -> list[Call]:
        term = torch.empty_like(out)
        return _steps((function, term, left, right), (np.add, out, start, term))

    return spelling


def _lerp(out: Tensor, start: Tensor, end: Tensor, share: Any) -> list[Call]:
    gap = torch.empty_like(out)
    return _steps((np.subtract, gap, end, start), (np.multiply, gap, gap, share), (np.add, out, start, gap))


def _power(out: Tensor, base: Any, exponent: Any) -> list[Call]:
    is_square = not isinstance(exponent, Tensor) and exponent == 2
    return _steps((np.multiply, out, base, base) if is_square else (np.power, out, base, exponent))


def _stack(out: Tensor, parts: list[Tensor], dim: int = 0) -> list[Call]:
    return [call for place, part in zip(out.unbind(dim), parts, strict=True) for call in _copy(place, part)]


def _in_torch(function: Any) -> Callable[..., list[Call]]:
    """For what NumPy lacks, or would do in threads of its own."""
    return lambda out, *args, **options: [partial(function, *args, **options, out=out)]


_SHOWN_BY_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format")
_UFUNCS: dict[str, np.ufunc] = dict(
    add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, neg=np.negative, abs=np.absolute,
    sqrt=np.sqrt, reciprocal=np.reciprocal, log=np.log, eq=np.equal, gt=np.greater,
    bitwise_or=np.bitwise_or, bitwise_not=np.invert,
)  # fmt: skip
_SPELLINGS: dict[str, Callable[..., list[Call]]] = {
    **{name: _ufunc(function) for name, function in _UFUNCS.items()},
    "rsub": lambda out, right, left: _steps((np.subtract, out, left, right)),
    "rsqrt": lambda out, source: _steps((np.sqrt, out, source), (np.reciprocal, out, out)),
    "pow": _power,
    "clamp": _clamp,
    "lerp": _lerp,
    "addcmul": _add_scaled(np.multiply),
    "addcdiv": _add_scaled(np.divide),
    "copy": lambda out, _, source: _copy(out, source),
    "_to_copy": _copy,
    "clone": _copy,
    "stack": _stack,
    "where": lambda out, mask, chosen, otherwise: _copy(out, otherwise) + _fill_where(out, mask, chosen),
    "masked_fill": lambda out, source, mask, value: _copy(out, source) + _fill_where(out, mask, value),
    "sum": _reduction(np.add, torch.sum),
    "mean": _reduction(np.add, torch.mean),
    "amax": _reduction(np.maximum, torch.amax),
    **{name: _in_torch(getattr(torch, name)) for name in ("mm", "addmm", "bmm", "cat", "gather", "argmax")},
    "leaky_relu": _in_torch(torch._C._nn.leaky_relu),
}
