"""Hands the programs of one machine on to the next, so that a population's step is traced once.

The graph stands for every line of Python, so a program may serve another machine only if all that its
tracing could read is the same there. Tensors may differ, since their values are inputs.
"""

import dataclasses
import sys
import time
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import Nest, map_leaves
from torchtrace.runtime.backend import Backend, Program
from torchtrace.runtime.reach import LONGEST
from torchtrace.runtime.tape import Tape
from torchtrace.runtime.tracing import Graph
from torchtrace.runtime.watch import Watch

Totals = dict[tuple[str, ...], Tensor]

# Enough for the steps, updates and evaluations of a few kinds of run.
_MOST_KEPT = 16


class _Kept(NamedTuple):
    """It holds none of its first machine's large tensors."""

    code: Any
    """None for a tape."""
    graph: Graph
    sources: list[int | tuple[tuple[str, ...], Tensor] | Tensor]
    """For each input: its place among a machine's tensors, metrics' names and empty totals, or a constant."""
    mode: Any


class Shelf:
    """``kind`` stands for all that the functions read, other than through a machine's ``source``."""

    def __init__(self, kind: Hashable = None, kept: dict[Hashable, _Kept] | None = None) -> None:
        self._kind, self._kept = kind, {} if kept is None else kept

    def section(self, kind: Hashable) -> "Shelf":
        return Shelf((self._kind, kind), self._kept)

    def program(
        self,
        index: int,
        backend: Backend,
        state: Nest,
        totals: Totals,
        source: object,
        build: Callable[[], Program | None],
    ) -> Program | None:
        """A kept program, on these tensors. If none fits, the one from ``build`` is kept."""
        started, watch = time.perf_counter(), Watch(source)
        tensors: dict[Tensor, int] = {}
        layout = repr(map_leaves(lambda leaf: _outline(leaf, tensors), state))
        key = (
            self._kind,
            index,
            backend.mode,
            layout,
            _outline(tuple(map(_items, watch.contents())), tensors),
        )
        if kept := self._kept.get(key):
            program, backend.mode = _moved(kept, list(tensors), totals, watch), kept.mode
            backend.seconds += time.perf_counter() - started
            return program
        built = build()
        if built is not None:
            run, graph, _ = built
            places: dict[Tensor, Any] = {t: (names, torch.zeros_like(t)) for names, t in totals.items()}
            places |= tensors
            # A large constant may come from an array or a list that is too long to be compared.
            if all(tensor in places or tensor.numel() <= LONGEST for tensor in graph.inputs):
                if len(self._kept) == _MOST_KEPT:
                    del self._kept[next(iter(self._kept))]
                sources = [places.get(t, t) for t in graph.inputs]
                bare = dataclasses.replace(graph, inputs=[])
                self._kept[key] = _Kept(None if isinstance(run, Tape) else run, bare, sources, backend.mode)
        return built


def _moved(kept: _Kept, tensors: list[Tensor], totals: Totals, watch: Watch) -> Program:
    inputs = []
    for source in kept.sources:
        if isinstance(source, tuple):
            inputs.append(totals.setdefault(source[0], source[1].clone()))
        else:
            inputs.append(tensors[source] if isinstance(source, int) else source)
    graph = dataclasses.replace(kept.graph, inputs=inputs)
    return Program(kept.code or Tape(graph, []), graph, watch)


def _items(contents: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(contents.items())


def _outline(value: Any, tensors: dict[Tensor, int]) -> Hashable:
    """Equal for values that trace alike. What an object holds has a place, and so an outline, of its own."""
    kind: Any = type(value)
    if kind is str or value is None:
        return value
    if isinstance(value, tuple):
        return tuple([_outline(part, tensors) for part in value])
    if isinstance(value, Tensor):
        return tensors.setdefault(value, len(tensors)), value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, FunctionType | MethodType):
        return getattr(value, "__code__", kind)
    if isinstance(value, type | ModuleType):
        return value
    is_plain = isinstance(value, np.generic) or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    compares = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return (kind, value) if is_plain and compares else kind
