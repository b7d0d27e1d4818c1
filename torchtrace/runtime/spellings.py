"""How a tape carries out each operation. On small tensors, NumPy takes a fraction of torch's time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtrace.runtime.effects import memory, written

Call = Callable[[], Any]

_EXACT_IN_NUMPY = (torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool)
# On AMD processors, oneDNN does larger products in half of MKL's time.
_LARGEST_FOR_BLAS = 1 << 20


def spell(operation: Any, args: Any, kwargs: Any, result: Any) -> list[Call]:
    """Calls that do ``operation(*args, **kwargs)`` again, into the tensors of ``result``."""
    name = _name(operation)
    tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
    converts = "dtype" in kwargs and name in ("mean", "linalg_vector_norm")
    if (
        name in _SPELLINGS
        and not converts
        and all(t.is_cpu and t.dtype in _EXACT_IN_NUMPY and t.numel() for t in tensors)
    ):
        options = {key: value for key, value in kwargs.items() if key not in _SHOWN_BY_THE_RESULT}
        try:
            return _SPELLINGS[name](result, *args, **options)
        except (TypeError, RuntimeError):  # an overload, option or tensor that the spelling does not cover
            pass
    call = partial(operation._op, *args, **kwargs)
    if memory(result) <= memory(written(operation, args, kwargs)):
        return [call]
    if isinstance(result, Tensor):
        return [lambda: result.copy_(call())]
    return [lambda: [held.copy_(new) for held, new in zip(result, call(), strict=True) if held is not None]]


def works_in_place(operation: Any) -> bool:
    """Whether its result may share the memory of any one operand."""
    return _name(operation) in {*_UFUNCS, "clone", "where", "lerp", "hardshrink", "relu"}


def _name(operation: Any) -> str:
    return operation.overloadpacket.__name__.strip("_")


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


def _is_same(value: Any, out: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype == out.dtype and value.is_set_to(out)


def _copy(out: Tensor, source: Any) -> list[Call]:
    if _is_same(source, out):
        return []
    return [partial(out.squeeze().numpy().__setitem__, ..., _array(source, out, out.dtype))]


def _where(out: Tensor, mask: Tensor, chosen: Tensor, otherwise: Tensor) -> list[Call]:
    if _is_same(mask, out):
        raise TypeError
    if _is_same(chosen, out):
        inverse = torch.empty_like(mask)
        return _steps((np.invert, inverse, mask)) + _fill_where(out, inverse, otherwise)
    return _copy(out, otherwise) + _fill_where(out, mask, chosen)


def _put(out: Tensor, indices: list[Tensor], values: Tensor) -> list[Call]:
    return [partial(out.numpy().__setitem__, tuple(map(Tensor.numpy, indices)), values.numpy())]


def _fill_where(out: Tensor, mask: Tensor, source: Any) -> list[Call]:
    target = out.squeeze().numpy()
    values = _array(source, out, out.dtype)
    flags = _array(mask, out, mask.dtype)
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
    def spelling(out: Tensor, start: Tensor, left: Tensor, right: Tensor, value: float = 1) -> list[Call]:
        term = torch.empty_like(out)
        scaling = [] if value == 1 else [(np.multiply, term, term, value)]
        return _steps((function, term, left, right), *scaling, (np.add, out, start, term))

    return spelling


def _lerp(out: Tensor, start: Tensor, end: Tensor, share: Any) -> list[Call]:
    gap = torch.empty_like(out)
    return _steps((np.subtract, gap, end, start), (np.multiply, gap, gap, share), (np.add, out, start, gap))


def _power(out: Tensor, base: Any, exponent: Any) -> list[Call]:
    is_square = not isinstance(exponent, Tensor) and exponent == 2
    return _steps((np.multiply, out, base, base) if is_square else (np.power, out, base, exponent))


def _stack(out: Tensor, parts: list[Tensor], dim: int = 0) -> list[Call]:
    return [call for place, part in zip(out.unbind(dim), parts, strict=True) for call in _copy(place, part)]


def _product(out: Tensor, *operands: Tensor) -> list[Call]:
    *bias, left, right = operands
    is_large = left.numel() * right.shape[1] > _LARGEST_FOR_BLAS and min(*left.shape, *right.shape) >= 16
    if not (is_large and out.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return [partial(torch.addmm if bias else torch.mm, *operands, out=out)]
    product = partial(torch.ops.mkldnn._linear_pointwise, left, right.t(), None, "none", [], "")
    return [(lambda: torch.add(product(), bias[0], out=out)) if bias else (lambda: out.copy_(product()))]


def _in_torch(function: Any) -> Callable[..., list[Call]]:
    """For what NumPy lacks, or would do in threads of its own."""
    return lambda out, *args, **options: [partial(function, *args, **options, out=out)]


_SHOWN_BY_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format")
_UFUNCS: dict[str, np.ufunc] = dict(
    add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, neg=np.negative, abs=np.absolute,
    sqrt=np.sqrt, reciprocal=np.reciprocal, log=np.log, eq=np.equal, gt=np.greater,
    ge=np.greater_equal, lt=np.less, le=np.less_equal, maximum=np.maximum, minimum=np.minimum,
    clamp_min=np.maximum, clamp_max=np.minimum, remainder=np.remainder, floor_divide=np.floor_divide,
    bitwise_or=np.bitwise_or, bitwise_and=np.bitwise_and, bitwise_xor=np.bitwise_xor, bitwise_not=np.invert,
    rshift=np.right_shift,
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
    "where": _where,
    "index_put": lambda out, target, *rest: _copy(out, target) + _put(out, *rest),
    "index_select": lambda out, source, dim, rows: [
        partial(source.numpy().take, rows.numpy(), dim, out.numpy())
    ],
    "relu": lambda out, source: [partial(torch.clamp_min, source, 0, out=out)],
    "masked_fill": lambda out, source, mask, value: _copy(out, source) + _fill_where(out, mask, value),
    "sum": _reduction(np.add, torch.sum),
    "mean": _reduction(np.add, torch.mean),
    "amax": _reduction(np.maximum, torch.amax),
    **{
        name: _in_torch(getattr(torch, name))
        for name in ("bmm", "cat", "gather", "argmax", "hardshrink", "hypot")
    },
    "mm": _product,
    "addmm": _product,
    "linalg_vector_norm": _in_torch(torch.linalg.vector_norm),
    "leaky_relu": _in_torch(torch._C._nn.leaky_relu),
}
