"""Replays a traced step over standing buffers: several times quicker than eager torch, with no compiler.

Since no buffer ever moves, views and constants are worked out once, and the rest is a list of calls.
"""

from collections import defaultdict
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtrace.runtime.effects import memory, written
from torchtrace.runtime.spellings import Call, spell, works_in_place
from torchtrace.runtime.tracing import Graph

_SHAPE_ONLY = (torch.ops.aten.zeros_like, torch.ops.aten.ones_like, torch.ops.aten.new_zeros)


class _Entry(NamedTuple):
    operation: Any
    args: Any
    kwargs: Any
    result: Any


class Tape:
    """``arguments`` are the inputs that differ from call to call. They are copied in, and back if changed."""

    def __init__(self, graph: Graph, arguments: list[Tensor]) -> None:
        self._graph, given = graph, set(arguments)
        self._arguments = [slot for slot, tensor in enumerate(graph.inputs) if tensor in given]
        self._standing = [tensor for tensor in graph.inputs if tensor not in given]
        self._record()

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._addresses != list(map(Tensor.data_ptr, self._standing)):
            self._record()
        for slot in self._arguments:
            self._inputs[slot].copy_(inputs[slot].detach())
        # Some operations keep what their backward pass needs only while gradients are on.
        with np.errstate(all="ignore"), torch.set_grad_enabled(True):
            for call in self._calls:
                call()
        for slot in self._changed:
            inputs[slot].detach().copy_(self._inputs[slot])
        return [output.clone() for output in self._outputs]

    def _record(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self._inputs = [tensor.detach() for tensor in self._graph.inputs]
            for slot in self._arguments:
                self._inputs[slot] = self._inputs[slot].clone()
            entries, outputs = _rehearse(self._graph, self._inputs)
            self._outputs = _aliases(outputs)
            changed = memory([written(*entry[:3]) for entry in entries])
            self._changed = [slot for slot in self._arguments if memory(self._inputs[slot]) & changed]
            self._calls = _plan(entries, changed | memory(self._inputs), memory((self._inputs, outputs)))
        self._addresses = list(map(Tensor.data_ptr, self._standing))


def _rehearse(graph: Graph, inputs: list[Tensor]) -> tuple[list[_Entry], list[Tensor]]:
    """Run the graph in torch, but leave its inputs as they are. Its results become the standing buffers."""
    nodes, entries, given = graph.module.graph, [], memory(inputs)
    values: dict[Node, Any] = dict(zip(nodes.find_nodes(op="placeholder"), inputs, strict=True))
    with torch.random.fork_rng(devices=[]):
        for node in (node for node in nodes.nodes if node.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            operands, changed = _aliases((tuple(args), dict(kwargs))), written(node.target, args, kwargs)
            if memory(changed) & given:
                values[node] = changed[0]
            elif "batch_norm" in str(node.target):  # it changes its statistics without declaring so
                values[node] = node.target(*tree_map_only(Tensor, Tensor.clone, args), **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
            if node.target is not getitem:
                entries.append(_Entry(node.target, operands[0], operands[1], _aliases(values[node])))
    return entries, [values[node] for node in tree_leaves(nodes.output_node().args)]


def _plan(entries: list[_Entry], varying: set[Any], lasting: set[Any]) -> list[Call]:
    """The calls for all but views and constants.

    Args:
        varying: the memory whose contents may change.
        lasting: the memory that is needed between calls.
    """
    calls: list[Call] = []
    uses: defaultdict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, entry in enumerate(entries):
        for tensor in filter(torch.is_tensor, tree_leaves(entry[1:])):
            uses[tensor.untyped_storage()].append((index, tensor))
    for index, entry in enumerate(entries):
        read, made = memory((entry.args, entry.kwargs)), memory(entry.result)
        is_view = made <= read and not written(*entry[:3])
        is_random = torch.Tag.nondeterministic_seeded in entry.operation.tags
        if entry.operation.overloadpacket in _SHAPE_ONLY:
            read = set()
        if not is_view and (is_random or (read | made) & varying):
            spent = {storage for storage in (read & varying) - lasting if uses[storage][-1][0] == index}
            # Writing over an operand that is no longer needed keeps large buffers in the cache.
            if made.isdisjoint(lasting | read) and (operand := _reusable(entry, spent)) is not None:
                uses[operand.untyped_storage()] = uses[made.pop()]
                for _, tensor in uses[operand.untyped_storage()]:
                    tensor.set_(
                        operand.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
                    )
            varying |= made
            calls += spell(*entry)
    return calls


def _reusable(entry: _Entry, spent: set[Any]) -> Tensor | None:
    operands, result = [arg for arg in entry.args if isinstance(arg, Tensor)], entry.result
    if not works_in_place(entry.operation) or result.untyped_storage().nbytes() != result.nbytes:
        return None
    layout = result.shape, result.stride(), result.dtype
    for operand in operands:
        storage = operand.untyped_storage()
        is_alike = (operand.shape, operand.stride(), operand.dtype) == layout
        is_alone = sum(other.untyped_storage() is storage for other in operands) == 1
        if storage in spent and is_alike and is_alone and storage.nbytes() == result.nbytes:
            return operand
    return None


def _aliases(values: Any) -> Any:
    """They keep their shapes, should a later operation change the originals' in place."""
    return tree_map_only(Tensor, Tensor.detach, values)
