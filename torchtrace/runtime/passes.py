"""Changes to a traced graph that let Inductor go over a large tensor in one lean pass."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchtrace.runtime.effects import memory, written
from torchtrace.runtime.rewrites import can_store

aten = torch.ops.aten

_LARGE = 1 << 10
_RESHAPES = (aten.t.default, aten.view.default, aten.detach.default, aten.transpose.int, aten.permute.default)


def improve(graph: Graph) -> None:
    changed = [target for node in graph.nodes for target in written(node.target, node.args, node.kwargs)]
    unsteady = memory([node.meta.get("val") for node in changed if isinstance(node, Node)])
    for node in graph.find_nodes(op="call_function", target=aten.sum.default):
        _factor_square_sum(graph, node, unsteady)
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if _size(node) >= _LARGE and node.meta["val"].dtype == torch.bfloat16:
            _store_if_flattened(graph, node)
    for node in list(graph.nodes):
        if _size(node) >= _LARGE and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            _store_small_operands(graph, node)


def _factor_square_sum(graph: Graph, total: Node, unsteady: set[Any]) -> None:
    """‖a ⊗ b‖² = ‖a‖² ‖b‖². One sample's gradient for a linear layer is such a product."""
    square: Any = total.args[0]
    if square.target is not aten.mul.Tensor or square.args[0] is not square.args[1] or total.kwargs:
        return
    product = square.args[0]
    while product.target in _RESHAPES:
        product = product.args[0]
    factors = product.all_input_nodes
    is_outer = len(factors) == 2 and _size(factors[0]) * _size(factors[1]) == _size(product) >= _LARGE
    if product.target is not aten.mul.Tensor or not is_outer:
        return
    values = [node.meta["val"] for node in (product, square, *factors)]
    if memory(values[:2]) & unsteady or any(value.dtype != torch.float32 for value in values):
        return
    with graph.inserting_before(product):
        call = graph.call_function
        # In float32 a factor's square could overflow where the product's does not.
        wide = [call(aten._to_copy.default, (factor,), {"dtype": torch.float64}) for factor in factors]
        norms = tuple(call(aten.sum.default, (call(aten.mul.Tensor, (each, each)),)) for each in wide)
        narrow = call(aten._to_copy.default, (call(aten.mul.Tensor, norms),), {"dtype": torch.float32})
    total.replace_all_uses_with(narrow, propagate_meta=True)


def _store_if_flattened(graph: Graph, conversion: Node) -> None:
    """Worked out in their flat shape, a normalised image's features would go one by one, not in vectors."""
    (flat,) = conversion.all_input_nodes
    if flat.target is aten.view.default and can_store(flat.meta["val"]):
        _store(graph, conversion, flat)


def _store_small_operands(graph: Graph, node: Node) -> None:
    """Inductor would work a scalar out again for every few weights."""
    for operand in node.all_input_nodes:
        value = operand.meta.get("val")
        if isinstance(value, Tensor) and value.numel() * 32 <= _size(node) and can_store(value):
            _store(graph, node, operand)


def _store(graph: Graph, user: Node, operand: Node) -> None:
    value = operand.meta["val"]
    with graph.inserting_before(user):
        stored = graph.call_function(aten.as_strided.default, (operand, list(value.shape), value.stride()))
    user.replace_input_with(operand, stored)


def _size(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, Tensor) and value.is_cpu else 0
