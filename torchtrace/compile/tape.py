"""Replays a traced step over standing buffers: several times quicker than eager torch, with no compiler.

Since no buffer ever moves, views and constants are worked out once, and the rest is a list of calls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtrace._nest import Nest, leaves, with_leaves
from torchtrace.compile.effects import memory, written
from torchtrace.compile.spellings import Call, spell
from torchtrace.compile.tracing import Graph

Callback = Callable[[list[Tensor]], Call]

_callbacks: ContextVar[list[Callback] | None] = ContextVar("callbacks", default=None)

# The operation only marks a place in the graph.
torch.library.define("torchtrace::call_back", "(int index, Tensor[] tensors) -> ()")
torch.library.impl("torchtrace::call_back", "Meta", lambda index, tensors: None)
_CALL_BACK = torch.ops.torchtrace.call_back.default
_SHAPE_ONLY = (torch.ops.aten.zeros_like, torch.ops.aten.ones_like, torch.ops.aten.new_zeros)


@contextmanager
def recording(callbacks: list[Callback] | None) -> Iterator[None]:
    """Trace inside this, and then give the list to the ``Tape``. None is for a trace that makes no tape."""
    token = _callbacks.set(callbacks)
    try:
        yield
    finally:
        _callbacks.reset(token)


def is_recording() -> bool:
    return _callbacks.get() is not None


def call_back(function: Callable[..., None], *args: Nest) -> None:
    """Have each replay call ``function(*args)`` at this point, for what has a quicker way of its own."""
    callbacks, values = _callbacks.get(), leaves(args)
    assert callbacks is not None

    def bind(tensors: list[Tensor]) -> Call:
        standing = iter(tensors)
        return partial(
            function, *with_leaves(args, [next(standing) if isinstance(v, Tensor) else v for v in values])
        )

    _CALL_BACK(len(callbacks), [v for v in values if isinstance(v, Tensor)])
    callbacks.append(bind)


class _Entry(NamedTuple):
    operation: Any
    args: Any
    kwargs: Any
    result: Any


class Tape:
    """``arguments`` says which inputs differ from call to call. They are copied in, and back if changed."""

    def __init__(self, graph: Graph, callbacks: list[Callback], arguments: list[int]) -> None:
        self._graph, self._callbacks, self._arguments = graph, callbacks, arguments
        self._standing = [tensor for slot, tensor in enumerate(graph.inputs) if slot not in arguments]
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
            entries, self._outputs = _rehearse(self._graph, self._inputs)
            changed = memory([written(*entry[:3]) for entry in entries])
            self._changed = [slot for slot in self._arguments if memory(self._inputs[slot]) & changed]
            self._calls = _plan(entries, self._callbacks, varying=changed | memory(self._inputs))
        self._addresses = list(map(Tensor.data_ptr, self._standing))


def _rehearse(graph: Graph, inputs: list[Tensor]) -> tuple[list[_Entry], list[Tensor]]:
    """Run the graph in torch and undo its effects. Its results become the standing buffers."""
    nodes, entries = graph.module.graph, []
    values: dict[Node, Any] = dict(zip(nodes.find_nodes(op="placeholder"), inputs, strict=True))
    with _restoring(inputs), torch.random.fork_rng(devices=[]):
        for node in (node for node in nodes.nodes if node.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            given = _aliases((tuple(args), dict(kwargs)))
            values[node] = None if node.target is _CALL_BACK else node.target(*args, **kwargs)
            if node.target is not getitem:
                entries.append(_Entry(node.target, given[0], given[1], _aliases(values[node])))
    return entries, [values[node] for node in tree_leaves(nodes.output_node().args)]


@contextmanager
def _restoring(tensors: list[Tensor]) -> Iterator[None]:
    """Every tensor is saved, since batch normalisation changes its statistics without declaring it."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in zip(tensors, saved, strict=True):
            if not tensor.equal(before):
                tensor.copy_(before)


def _plan(entries: list[_Entry], callbacks: list[Callback], varying: set[Any]) -> list[Call]:
    """The calls for all but views and constants. ``varying`` is the memory whose contents may change."""
    calls = []
    for entry in entries:
        if entry.operation is _CALL_BACK:
            calls.append(callbacks[entry.args[0]](entry.args[1]))
            continue
        read, made = memory((entry.args, entry.kwargs)), memory(entry.result)
        is_view = made <= read and not written(*entry[:3])
        is_random = torch.Tag.nondeterministic_seeded in entry.operation.tags
        if entry.operation.overloadpacket in _SHAPE_ONLY:
            read = set()
        if not is_view and (is_random or (read | made) & varying):
            varying |= made
            calls += spell(*entry)
    return calls


def _aliases(values: Any) -> Any:
    """They keep their shapes, should a later operation change the originals' in place."""
    return tree_map_only(Tensor, Tensor.detach, values)
