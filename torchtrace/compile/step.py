"""Runs one step function eagerly, from a tape, or as machine code."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from torchtrace._nest import leaves, map_leaves, with_leaves
from torchtrace.compile import cache, tape
from torchtrace.compile.tracing import trace

log = logging.getLogger(__name__)

CompileMode = bool | Literal["auto"]
StepMode = CompileMode | Literal["tape"]

# A tape frees nothing, and a step this large loses little time to Python.
_LARGEST_TAPE = 256 << 20


class CompileError(RuntimeError):
    """The step could not be compiled."""


def give_up(what: str, error: Exception, *, required: bool) -> None:
    """Raise if compiling was required, and otherwise say why it is off."""
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    if required:
        raise CompileError(f"cannot compile {what}: {reason}") from error
    _warn_once(f"Running more slowly, because {what} cannot be compiled: {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class CompiledStep:
    """Calls ``step`` through Inductor, which compiles it at the first call and caches it on disk.

    ``step`` may use any modules, optimizers and tensors that it can reach, and may take gradients.
    It must change tensors only in place, and neither read nor branch on their values. Its Python
    runs once, so a number that changes between calls has to be a tensor. Call ``reset`` after
    replacing any tensor that it uses, as an optimizer's ``load_state_dict`` does.

    Args:
        step: takes and returns tensors, or dicts and tuples of them.
        mode: False runs eagerly. "tape" replays the traced step without a compiler, or runs eagerly if
            it cannot. "auto" logs the reason and does the same where True would raise.
        recompute: work intermediate values out again rather than store them, which is quicker when
            they would not fit in the CPU's caches.
    """

    def __init__(self, step: Callable[..., Any], mode: StepMode = True, *, recompute: bool = False) -> None:
        self._step, self._mode, self._recompute = step, mode, recompute
        self._variants: dict[Any, Callable[[list[Any]], Any]] = {}
        self.seconds = 0.0
        """The time spent tracing, compiling and loading."""

    @property
    def compiled(self) -> bool:
        return self._mode in (True, "auto")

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
        variant = self._variants.get(key)
        if variant is None:
            return self._first_call(key, args)
        return variant(values)

    def _first_call(self, key: Any, args: tuple[Any, ...]) -> Any:
        started = time.perf_counter()
        try:
            self._variants[key] = self._prepare(args)
        except Exception as error:
            mode = self._mode
            if mode is True:
                give_up("the step", error, required=True)
            self._mode = "tape" if mode == "auto" else False
            # A fault in the step itself should show as that, and not as a failure to compile.
            result = self(*args)
            if mode == "auto":
                give_up("the step", error, required=False)
            return result
        self.seconds += time.perf_counter() - started
        return self(*args)

    def _prepare(self, args: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        # Stand-ins keep an argument apart from the same tensor passed twice or also used as state.
        stand_ins = map_leaves(lambda v: v.detach() if isinstance(v, Tensor) else v, args)
        callbacks: list[tape.Callback] = []
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            tape.recording(None if self.compiled else callbacks),
        ):
            graph = trace(lambda: self._step(*stand_ins), for_inductor=self.compiled)
        inputs, result = graph.inputs, graph.result
        sources = {id(value): index for index, value in enumerate(leaves(stand_ins))}
        slots = [(slot, sources[id(tensor)]) for slot, tensor in enumerate(inputs) if id(tensor) in sources]
        if self.compiled:
            run = cache.load_or_build(graph, recompute=self._recompute)
        elif graph.size <= _LARGEST_TAPE and all(tensor.is_cpu for tensor in inputs):
            run = tape.Tape(graph, callbacks, [slot for slot, _ in slots])
        else:
            raise RuntimeError("a tape is for small steps on the CPU")

        def call(values: list[Any]) -> Any:
            for slot, source in slots:
                inputs[slot] = values[source]
            outputs = run(inputs)
            if result is None:
                return None
            return outputs[0] if result == 0 else with_leaves(result, outputs)

        return call
