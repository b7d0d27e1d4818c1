"""Quicker spellings of some operations. Each choice depends on shapes alone, so runs repeat."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten

# MKL, which torch multiplies with on x86, keeps its best kernels for Intel's processors.
_IS_AMD = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
PREFERS_ONEDNN = _IS_AMD and torch.backends.mkldnn.is_available()
# Up to this many multiply-adds, loops that fuse with their neighbours beat a call to a library.
_LARGEST_FUSED = 1 << (23 if _IS_AMD else 21)
_LARGEST_PLAIN = 1 << 12
# As many sums at once as keep the multipliers busy, and still fit in the registers.
_BANDS = 8
_WIDEST_FUSED = 16


def _product(left: Tensor, right: Tensor) -> Any:
    (rows, shared), columns = left.shape[-2:], right.shape[-1]
    work = rows * shared * columns
    if not left.is_cpu or left.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if shared == 1:
        return left * right
    if work * math.prod(left.shape[:-2]) > _LARGEST_FUSED:
        return _by_onednn(left, right)
    if work <= _LARGEST_PLAIN or min(rows, shared, columns) <= 2:
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    if shared % 2:
        return NotImplemented
    return _banded(right.mT, left.mT).mT if columns < 8 <= rows else _banded(left, right)


def _by_onednn(left: Tensor, right: Tensor) -> Any:
    if not PREFERS_ONEDNN or left.ndim != 2 or left.dtype != torch.float32:
        return NotImplemented
    # It reads a whole matrix or its transpose as it lies. A slice would get a slow kernel.
    weights = right.mT if right.is_contiguous() else right.mT.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weights, None, "none", [], "")


def _banded(left: Tensor, right: Tensor) -> Tensor:
    """Inductor fuses the bands into one loop, in which they share each load from ``right``.

    Taking every other entry of ``left`` leaves the columns as the only axis that it can vectorise.
    """
    left = _stored(left) if left.is_contiguous() else _stored(left.mT.contiguous()).mT
    right, count = _stored(right.contiguous()).unsqueeze(-3), math.gcd(left.shape[-2], _BANDS)
    even, odd = right[..., 0::2, :], right[..., 1::2, :]
    bands = (left[..., start::count, :, None] for start in range(count))
    sums = [(band[..., 0::2, :] * even + band[..., 1::2, :] * odd).sum(-2) for band in bands]
    return torch.stack(sums, -2).flatten(-3, -2)


def _convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *layout: Any) -> Any:
    """With a band for each column of the result. It reads the image itself, and copies no patches."""
    if bias is not None or not _is_small_convolution(images, weight, *layout):
        return NotImplemented
    patches = _patches(images, weight)[..., None]
    filters = _stored(_even_channels(weight).flatten(2).movedim(0, -1).contiguous())
    columns = [
        (column[..., 0::2, :] * filters[:, 0::2] + column[..., 1::2, :] * filters[:, 1::2]).sum((2, 3))
        for column in patches.unbind(2)
    ]
    return torch.stack(columns, 2).movedim(-1, 1)


def _convolution_backward(grad: Tensor, images: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    """For a first layer, where only the filters need a gradient."""
    *layout, wanted = options
    if list(wanted) != [False, True, False] or not _is_small_convolution(images, weight, *layout):
        return NotImplemented
    filters, channels, height, width = weight.shape
    # A few images at a time, since they then stay in the cache, and Inductor's long sums are slow.
    groups, bands = (-1, math.gcd(len(images), _BANDS)), 2 * width
    patches = _patches(images, weight).unflatten(0, groups)[..., None]
    grad = _stored(grad.movedim(1, -1).contiguous()).unflatten(0, groups)[..., None, None, :]
    sums = [(patches[..., start::bands, :] * grad).sum((1, 2, 3)) for start in range(bands)]
    total = torch.stack(sums, 3).sum(0).view(height, width, -1, filters)
    return None, total[:, :, :channels].permute(3, 2, 0, 1), None


def _is_small_convolution(images: Tensor, weight: Tensor, *layout: Any) -> bool:
    """Only with channels-last filters does torch lay out the result as we do."""
    stride, padding, dilation, transposed, _, groups = layout
    is_plain = {*stride, *dilation, groups} == {1} and not any(padding) and not transposed
    is_small = max(images.shape[1], images.shape[-1]) <= _WIDEST_FUSED
    has_channels_last = weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
    return is_plain and is_small and has_channels_last and images.is_cpu and images.dtype == torch.float32


def _patches(images: Tensor, weight: Tensor) -> Tensor:
    """A view: ``[batch, row, column, the patch's row, its columns × channels]``."""
    pixels, (height, width) = _stored(_even_channels(images).contiguous()), weight.shape[2:]
    channels = pixels.shape[-1]
    return pixels.flatten(2).unfold(1, height, 1).unfold(2, width * channels, channels)


def _even_channels(tensor: Tensor) -> Tensor:
    """With the channels last, and a blank one more if they are odd."""
    return torch.nn.functional.pad(tensor.movedim(1, -1), (0, tensor.shape[1] % 2))


def _stored(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride()) if can_store(tensor) else tensor


def can_store(tensor: Tensor) -> bool:
    """Whether ``as_strided`` is safe as a way to make Inductor store a value, rather than repeat its work."""
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def _linear(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """Apart from its product, the bias fuses with the activation that follows."""
    if scales or not left.is_cpu:
        return NotImplemented
    product = _product(left, right)
    return (left @ right if product is NotImplemented else product) + bias


def _in_parts(operation: Any) -> Callable[..., Any]:
    """Inductor would take it apart too, but only after ``passes`` has had its turn."""
    return lambda first, *rest: (
        decomposition_table[operation](first, *rest) if first.is_cpu else NotImplemented
    )


def _variance(source: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes. Inductor's single one divides at every step, which takes most of a layer norm's time."""
    if not source.is_cpu or correction != 0 or not keepdim or source.dtype != torch.float32:
        return NotImplemented
    mean = source.mean(dim, keepdim=True)
    return (source - mean).square().mean(dim, keepdim=True), mean


def _gathered(source: Tensor, dim: int, index: Tensor) -> Any:
    """Inductor would look the rows up again, and work out their indices again, for each use."""
    if not source.is_cpu or dim != 0 or source.ndim == 0 or index.ndim != 1:
        return NotImplemented
    rows = source[_stored(index)]
    return _stored(rows) if index.numel() > 1 else rows


def _power(base: float, exponent: Tensor) -> Any:
    """Inductor computes an exponential once, but Adam's βᵗ again for every few weights."""
    return (exponent * math.log(base)).exp() if base > 0 and exponent.is_floating_point() else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _linear,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.index_select.default: _gathered,
    aten.var_mean.correction: _variance,
    aten.pow.Scalar: _power,
    **{op: _in_parts(op) for op in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default)},
}
