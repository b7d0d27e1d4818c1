"""Changes to a traced graph that let Inductor update a large weight in one lean pass."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchtrace.compile.rewrites import can_store

aten = torch.ops.aten

_LARGE = 1 << 10
_RESHAPES = (aten.t.default, aten.view.default, aten.detach.default, aten.transpose.int, aten.permute.default)


def improve(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.sum.default:
            _factor_square_sum(graph, node)
    for node in list(graph.nodes):
        if _size(node) >= _LARGE and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            _store_small_operands(graph, node)


def _factor_square_sum(graph: Graph, total: Node) -> None:
    """‖a ⊗ b‖² = ‖a‖² ‖b‖². One sample's gradient for a linear layer is such a product."""
    square: Any = total.args[0]
    if square.target is not aten.mul.Tensor or square.args[0] is not square.args[1] or total.kwargs:
        return
    product = square.args[0]
    while product.target in _RESHAPES:
        product = product.args[0]
    factors = product.all_input_nodes
    is_outer = len(factors) == 2 and _size(factors[0]) * _size(factors[1]) == _size(product) >= _LARGE
    if product.target is aten.mul.Tensor and is_outer:
        with graph.inserting_before(product):
            norms = [
                graph.call_function(aten.sum.default, (graph.call_function(aten.mul.Tensor, (f, f)),))
                for f in factors
            ]
            total.replace_all_uses_with(
                graph.call_function(aten.mul.Tensor, tuple(norms)), propagate_meta=True
            )


def _store_small_operands(graph: Graph, node: Node) -> None:
    """Inductor would work a scalar out again for every few weights."""
    for operand in node.all_input_nodes:
        value = operand.meta.get("val")
        if isinstance(value, Tensor) and value.numel() * 32 <= _size(node) and can_store(value):
            with graph.inserting_before(node):
                stored = graph.call_function(
                    aten.as_strided.default, (operand, list(value.shape), value.stride())
                )
            node.replace_input_with(operand, stored)


def _size(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, Tensor) and value.is_cpu else 0
