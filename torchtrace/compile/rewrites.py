"""Quicker spellings of some operations. Each choice depends on shapes alone, so runs repeat."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Up to this many multiply-adds, a call to BLAS costs more than the arithmetic.
_LARGEST_FUSED = 1 << 12
_LARGEST_FUSED_VECTOR = 1 << 15


def _product(left: Tensor, right: Tensor) -> Any:
    (rows, shared), columns = left.shape[-2:], right.shape[-1]
    work = rows * shared * columns
    if not left.is_cpu:
        return NotImplemented
    if shared == 1:
        return left * right
    if work <= (_LARGEST_FUSED_VECTOR if rows <= 2 else _LARGEST_FUSED):
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return NotImplemented


def _linear(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """Apart from its product, the bias fuses with the activation that follows."""
    if scales or not left.is_cpu:
        return NotImplemented
    product = _product(left, right)
    return (left @ right if product is NotImplemented else product) + bias


def _power(base: float, exponent: Tensor) -> Any:
    """Inductor computes an exponential once, but Adam's βᵗ again for every few weights."""
    return (exponent * math.log(base)).exp() if base > 0 and exponent.is_floating_point() else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _linear,
    aten.pow.Scalar: _power,
}
