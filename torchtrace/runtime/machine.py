"""Holds a state, and runs functions from state to state on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchtrace._arrays import OVERWRITING, holding
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.runtime.backend import Backend, CompileError, Mode, Program, UnsettledError
from torchtrace.runtime.shelf import Shelf
from torchtrace.runtime.standing import StandingCode

Metrics = dict[str, Tensor | tuple[Tensor, Tensor]]
"""Values to average, by name. A pair is values and a mask, of the same shape, of those that count."""
Function = Callable[[Any], tuple[Any, Metrics]]


class Machine:
    """``calls[k]()`` applies ``functions[k]``, writes its result over ``state``, and totals its metrics.

    Each is compiled at its first call. Only one that runs eagerly may change the state's structure or shapes.

    Args:
        eager: for each function, whether it must run eagerly on a state of this structure.
        source: reaches all the Python objects that the functions use.
        given: the tensors beside the state that they read, if ``source`` does not reach them.
        shelf: where machines with the same functions leave their programs for each other.
    """

    def __init__(
        self,
        state: Nest,
        functions: Sequence[Function],
        source: object,
        mode: Mode,
        *,
        eager: Sequence[Callable[[Any], bool]],
        recompute: bool = False,
        given: Sequence[Tensor] = (),
        shelf: Shelf | None = None,
    ) -> None:
        self._functions, self._eager, self._source = functions, eager, source
        self._given, self._shelf = tuple(given), shelf
        self.backend = Backend(mode, recompute=recompute, stands=True)
        self.totals: dict[tuple[str, ...], Tensor] = {}
        """For each set of metrics, their sums and their counts."""
        self.calls: list[Callable[[], Any]] = []
        self._settled: set[int] = set()
        self.load(state)

    def load(self, state: Nest) -> None:
        """Take over a state's tensors, which nothing else may then use."""
        seen: set[int] = set()

        def own(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            is_whole = leaf.is_contiguous() and leaf.untyped_storage().nbytes() == leaf.nbytes
            tensor = leaf.detach() if is_whole and leaf.data_ptr() not in seen else _copy(leaf)
            seen.add(tensor.data_ptr())
            return tensor

        self.state = map_leaves(own, state)
        self._forget_programs()

    def is_built(self, index: int) -> bool:
        """Whether ``calls[index]`` is a program, which calling it does not replace."""
        return index in self._programs

    def follow_changes(self) -> None:
        """Build the programs again if anything that they were built from has changed."""
        if any(program.watch.change() for program in self._programs.values()):
            self._forget_programs()
        self._bind()

    def drain_metrics(self) -> dict[str, float]:
        """The means since the last call, for the names that had any values."""
        sums: dict[str, list[float]] = {}
        for names, totals in self.totals.items():
            for name, *numbers in zip(names, *totals.tolist(), strict=True):
                sums[name] = [a + b for a, b in zip(sums.get(name, (0, 0)), numbers, strict=True)]
            totals.zero_()
        return {name: total / count for name, (total, count) in sums.items() if count}

    def apply(self, function: Function) -> None:
        """Run a function eagerly."""
        self._reshaped = False
        with torch.enable_grad():
            self.state = self._run(function)
        if self._reshaped:
            self._forget_programs()
        self._bind()  # a module may have given one of its tensors other memory

    def _bind(self) -> None:
        for index, (run, graph, _) in self._programs.items():
            is_standing = isinstance(run, StandingCode)
            self.calls[index] = run.bind(graph.inputs) if is_standing else partial(run, graph.inputs)

    def _forget_programs(self) -> None:
        self._programs: dict[int, Program] = {}
        self.calls[:] = [partial(self._build, index) for index in range(len(self._functions))]

    def _build(self, index: int) -> None:
        function, program = self._functions[index], None
        if self._eager[index](self.state):
            self.apply(function)
            return
        if self.backend.mode is not False:
            try:
                program = self._program(index)
            except CompileError:
                raise
            except Exception as error:
                # A fault in the step itself should show as that, and not as a failure to compile.
                self.apply(function)
                if isinstance(error, UnsettledError) and index not in self._settled:
                    self._settled.add(index)
                    return
                self.backend.give_up(error)
                self._forget_programs()
                return
        if program is None:
            self.calls[index] = partial(self.apply, function)
        else:
            self._programs[index] = program
            self._bind()
        self.calls[index]()

    def _program(self, index: int) -> Program | None:
        def build() -> Program | None:
            return self.backend.build(lambda: self._run(self._functions[index]) and None, self._source, [])

        if self._shelf is None:
            return build()
        return self._shelf.program(
            index, self.backend, (self.state, self._given), self.totals, self._source, build
        )

    def _run(self, function: Function) -> Nest:
        with holding(OVERWRITING):
            state, metrics = function(self.state)
        with torch.no_grad():
            if metrics:
                self._total(metrics)
            writes: list[tuple[Tensor, Tensor]] = []
            state = self._match(self.state, state, "state", writes)
            # A new value may be an old one from another place, which must be read before it is lost.
            for held, new in [(held, new.clone()) for held, new in writes]:
                held.copy_(new)
        return state

    def _match(self, held: Nest, new: Nest, path: str, writes: list[tuple[Tensor, Tensor]]) -> Nest:
        """The state after the step, in the held tensors wherever the new values fit them."""
        if new is held:
            return held
        if isinstance(held, Tensor) and isinstance(new, Tensor):
            if held.shape == new.shape and torch.can_cast(new.dtype, held.dtype):
                writes.append((held, new))
                return held
        elif isinstance(held, dict) and isinstance(new, dict) and held.keys() == new.keys():
            return {key: self._match(held[key], new[key], f"{path}[{key!r}]", writes) for key in held}
        elif isinstance(held, tuple) and type(held) is type(new) and len(held) == len(new):
            names = getattr(held, "_fields", range(len(held)))
            parts = [
                self._match(a, b, f"{path}.{n}", writes) for n, a, b in zip(names, held, new, strict=True)
            ]
            return getattr(held, "_make", tuple)(parts)
        elif not any(isinstance(leaf, Tensor) for leaf in leaves((held, new))) and held == new:
            return held
        if torch.compiler.is_compiling():
            raise UnsettledError(f"{path} changes from {_describe(held)} to {_describe(new)}")
        self._reshaped |= not isinstance(held, dict) or bool(held)
        # A large new array is taken as it is, so that its untouched pages stay free.
        return map_leaves(lambda v: _copy(v) if isinstance(v, Tensor) and v.nbytes < 1 << 26 else v, new)

    def _total(self, metrics: Metrics) -> None:
        pairs = [
            value if isinstance(value, tuple) else _all_counted(torch.as_tensor(value))
            for value in metrics.values()
        ]
        names, dtype = tuple(metrics), torch.get_default_dtype()
        sums = [torch.where(counted, values.detach(), 0).sum(dtype=dtype) for values, counted in pairs]
        counts = [counted.expand_as(values).sum(dtype=dtype) for values, counted in pairs]
        if names not in self.totals:
            with _disable_current_modes():
                self.totals[names] = torch.zeros(2, len(names), device=sums[0].device)
        self.totals[names].add_(torch.stack(sums + counts).view(2, -1))


def _all_counted(values: Tensor) -> tuple[Tensor, Tensor]:
    return values, torch.ones_like(values, dtype=torch.bool)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
