"""Makes a step into a program, by the quickest means that gives the eager result."""

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace.errors import first_line, warn_once
from torchtrace.runtime import inductor
from torchtrace.runtime.tape import Tape
from torchtrace.runtime.tracing import Graph, trace
from torchtrace.runtime.watch import Watch

Mode = bool | Literal["auto", "tape"]

# A tape frees nothing, and a step this large loses little time to Python.
_LARGEST_TAPE = 256 << 20


class CompileError(RuntimeError):
    """The step could not be compiled."""


class UnsettledError(RuntimeError):
    """The step changes something that a graph does not record. That may be only its set-up."""


class Program(NamedTuple):
    run: Any
    """A function of the graph's inputs, or a ``StandingCode``."""
    graph: Graph
    watch: Watch


class Backend:
    """With ``stands``, each call of a program is on the same tensors."""

    def __init__(self, mode: Mode, *, recompute: bool, stands: bool = False) -> None:
        self.mode, self._settings = mode, {"recompute": recompute, "stands": stands}
        self.seconds = 0.0
        """The time spent tracing, compiling and loading."""

    @property
    def compiled(self) -> bool:
        return self.mode in (True, "auto")

    def build(self, step: Callable[[], Any], source: object, arguments: list[Tensor]) -> Program | None:
        """None if the step is to run eagerly. Raises if it cannot be traced, having changed nothing.

        Args:
            source: reaches all the Python objects that the step uses.
            arguments: the tensors for which the caller will put others among the inputs.
        """
        started = time.perf_counter()
        try:
            if self.compiled:
                graph, watch = checked_trace(step, source, for_inductor=True)
                try:
                    return Program(inductor.load_or_build(graph, **self._settings), graph, watch)
                except Exception as error:
                    self.give_up(error, "tape")
            graph, watch = checked_trace(step, source, for_inductor=False)
            if graph.size <= _LARGEST_TAPE and all(tensor.is_cpu for tensor in graph.inputs):
                return Program(Tape(graph, arguments), graph, watch)
            return None
        finally:
            self.seconds += time.perf_counter() - started

    def retracer(self, step: Callable[[], Any], source: object) -> Callable[[], Graph]:
        """Traces the step again, as ``build`` just did."""
        for_inductor = self.compiled
        return lambda: checked_trace(step, source, for_inductor=for_inductor)[0]

    def give_up(self, error: Exception, mode: Mode = False) -> None:
        """Raise if compiling was required, and otherwise say why it is off."""
        if self.mode is True:
            raise CompileError(f"cannot compile the step: {first_line(error)}") from error
        warn_once("Running more slowly, because the step cannot be compiled", error)
        self.mode = mode


def checked_trace(step: Callable[[], Any], source: object, *, for_inductor: bool) -> tuple[Graph, Watch]:
    watch = Watch(source)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            graph = trace(step, for_inductor=for_inductor)
    finally:
        if changed := watch.undo():
            raise UnsettledError(f"it changes {changed} in Python, which would happen only once")
    watch.add_gradients(graph.gradients_read)
    return graph, watch
