"""Runs one step function either eagerly or as machine code."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from torchtrace._nest import leaves, map_leaves, with_leaves
from torchtrace.compile.cache import load_or_build
from torchtrace.compile.tracing import trace

__all__ = ["CompileError", "CompileMode", "CompiledStep"]

log = logging.getLogger(__name__)

CompileMode = bool | Literal["auto"]


class CompileError(RuntimeError):
    """The step could not be compiled."""


@functools.cache
def _explain(reason: str) -> None:
    """Once for each reason, however many steps it stops."""
    log.warning("Running eagerly, because the step cannot be compiled: %s", reason)


class CompiledStep:
    """Calls ``step`` through Inductor, which compiles it at the first call and caches it on disk.

    ``step`` may use any modules, optimizers and tensors that it can reach, and may take gradients.
    It must change tensors only in place, and neither read nor branch on their values. Its Python
    runs once, so a number that changes between calls has to be a tensor. Call ``reset`` after
    replacing any tensor that it uses, as an optimizer's ``load_state_dict`` does.

    Args:
        step: takes and returns tensors, or dicts and tuples of them.
        mode: False runs eagerly. "auto" logs the reason and runs eagerly where True would raise.
        recompute: work intermediate values out again rather than store them, which is quicker when
            they would not fit in the CPU's caches.
    """

    def __init__(
        self, step: Callable[..., Any], mode: CompileMode = True, *, recompute: bool = False
    ) -> None:
        self._step, self._mode, self._recompute = step, mode, recompute
        self._variants: dict[Any, Callable[[list[Any]], Any]] = {}
        self.seconds = 0.0
        """The time spent tracing, compiling and loading."""

    @property
    def compiled(self) -> bool:
        return self._mode is not False

    def reset(self) -> None:
        self._variants.clear()

    def __call__(self, *args: Any) -> Any:
        if self._mode is False:
            return self._step(*args)
        if not args and () in self._variants:
            return self._variants[()]([])
        values = leaves(args)
        # Machine code trusts its inputs, so each layout of the arguments gets its own.
        key = tuple(
            [(v.shape, v.stride(), v.dtype, v.device) if isinstance(v, Tensor) else v for v in values]
        )
        if key not in self._variants:
            started = time.perf_counter()
            try:
                self._variants[key] = self._compile(args)
                self.seconds += time.perf_counter() - started
            except Exception as error:
                reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                if self._mode is True:
                    raise CompileError(f"cannot compile the step: {reason}") from error
                # A fault in the step itself should show as that, and not as a failure to compile.
                self._mode = False
                result = self._step(*args)
                _explain(reason)
                return result
        return self._variants[key](values)

    def _compile(self, args: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        # Stand-ins keep an argument apart from the same tensor passed twice or also used as state.
        stand_ins = map_leaves(lambda v: v.detach() if isinstance(v, Tensor) else v, args)
        with torch.enable_grad():
            graph = trace(lambda: self._step(*stand_ins))
        run, inputs, result = load_or_build(graph, recompute=self._recompute), graph.inputs, graph.result
        sources = {id(value): index for index, value in enumerate(leaves(stand_ins))}
        slots = [(slot, sources[id(tensor)]) for slot, tensor in enumerate(inputs) if id(tensor) in sources]

        def call(values: list[Any]) -> Any:
            for slot, source in slots:
                inputs[slot] = values[source]
            outputs = run(inputs)
            if result is None:
                return None
            return outputs[0] if result == 0 else with_leaves(result, outputs)

        return call
