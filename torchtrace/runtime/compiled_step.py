"""``CompiledStep``, for steps in users' own loops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from torchtrace._nest import leaves, map_leaves, with_leaves
from torchtrace.runtime.backend import Backend, CompileError, Mode, Program, UnsettledError

# A build takes seconds, so a step that keeps needing new ones is better not compiled.
_CALLS_WORTH_A_BUILD = 100
_MOST_WASTED_BUILDS = 2
_MOST_VARIANTS = 32


class CompiledStep:
    """Calls ``step`` through Inductor, which compiles it at the first call and caches it on disk.

    ``step`` may use any modules, optimizers and tensors that it can reach, and may take gradients.
    It must change tensors only in place, and neither read nor branch on their values. Its Python runs
    once. If anything that it used then changes, it is built again, so a number that often changes has to
    be a tensor or an argument.

    Args:
        step: takes tensors, numbers, arrays and lists, or dicts and tuples of them. All reach it as tensors,
            except for bools, and numbers that it branches on. It returns tensors.
        mode: False runs eagerly. "tape" replays the traced step without a compiler, or runs eagerly if
            it cannot. "auto" logs the reason and does the same where True would raise.
        recompute: work intermediate values out again rather than store them, which is quicker when
            they would not fit in the CPU's caches.
    """

    unwatched = True

    def __init__(self, step: Callable[..., Any], mode: Mode = True, *, recompute: bool = False) -> None:
        self._step, self._backend = step, Backend(mode, recompute=recompute)
        self._variants: dict[Any, _Variant] = {}
        self._tensor_kinds: tuple[type, ...] = (float, int)
        self._wasted_builds, self._has_settled = 0, False

    @property
    def compiled(self) -> bool:
        return self._backend.compiled

    @property
    def seconds(self) -> float:
        """The time spent tracing, compiling and loading."""
        return self._backend.seconds

    def reset(self) -> None:
        """Build the step again at its next call."""
        self._variants.clear()
        self._wasted_builds, self._has_settled = 0, False

    def __call__(self, *args: Any) -> Any:
        values = leaves(args)
        if not all(type(value) is Tensor for value in values):
            args = map_leaves(_as_tensor, args)
            values = [torch.tensor(v) if type(v) in self._tensor_kinds else v for v in leaves(args)]
        if self._backend.mode is False:
            return self._step(*args)
        # Machine code trusts its inputs, so each layout of the arguments gets its own.
        layouts = [(v.shape, v.stride(), v.dtype, v.device) if isinstance(v, Tensor) else v for v in values]
        nesting = len(args) if all(map(torch.is_tensor, args)) else repr(map_leaves(type, args))
        key = (nesting, _settings(), *layouts)
        variant = self._variants.get(key)
        if variant is None:
            return self._build(key, args, values)
        changed = variant.change()
        if changed is None:
            return variant(values)
        self._wasted_builds = self._wasted_builds + 1 if variant.calls < _CALLS_WORTH_A_BUILD else 0
        if self._wasted_builds > _MOST_WASTED_BUILDS:
            advice = "make it a tensor that changes in place, or an argument"
            self._backend.give_up(RuntimeError(f"{changed} keeps changing: {advice}"))
        del self._variants[key]
        self._has_settled = False
        return self(*args)

    def _build(self, key: Any, args: tuple[Any, ...], values: list[Any]) -> Any:
        # Stand-ins keep an argument apart from the same tensor passed twice or also used as state.
        stand_ins = [value.detach() if isinstance(value, Tensor) else value for value in values]
        tensors = [value for value in stand_ins if isinstance(value, Tensor)]
        try:
            if len(self._variants) >= _MOST_VARIANTS:
                raise RuntimeError("its arguments keep changing in shape, or in a value that it branches on")
            program = self._backend.build(
                lambda: self._step(*with_leaves(args, stand_ins)), self._step, tensors
            )
        except CompileError:
            raise
        except Exception as error:
            return self._fall_back(error, args)
        if program is None:
            self._backend.mode = False
            return self._step(*args)
        self._variants[key] = _Variant(program, stand_ins)
        return self._variants[key](values)

    def _fall_back(self, error: Exception, args: tuple[Any, ...]) -> Any:
        if isinstance(error, UnsettledError) and not self._has_settled:
            # Optimizers and lazy layers set themselves up in their first real step.
            self._has_settled = True
            return self._step(*args)
        if any(type(value) in self._tensor_kinds for value in leaves(args)):
            self._tensor_kinds = self._tensor_kinds[:-1]
            return self(*args)
        if self._backend.mode is True:
            self._backend.give_up(error)
        # A fault in the step itself should show as that, and not as a failure to compile.
        result = self._step(*args)
        self._backend.give_up(error)
        return result


class _Variant:
    """The step as built for one layout of its arguments."""

    def __init__(self, program: Program, stand_ins: list[Any]) -> None:
        self._program, self.calls = program, 0
        sources, inputs = {id(value): index for index, value in enumerate(stand_ins)}, program.graph.inputs
        self._slots = [(slot, sources[id(t)]) for slot, t in enumerate(inputs) if id(t) in sources]
        self._standing = [tensor for tensor in inputs if id(tensor) not in sources]
        self._guards = TensorGuards(*self._standing, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def change(self) -> str | None:
        if not self._guards.check(*self._standing):
            return "a tensor's shape, dtype, device or requires_grad"
        return self._program.watch.change()

    def __call__(self, values: list[Any]) -> Any:
        self.calls += 1
        run, graph, _ = self._program
        inputs = graph.inputs.copy()
        for slot, source in self._slots:
            inputs[slot] = values[source]
        outputs = run(inputs)
        return outputs[0] if graph.result == 0 else with_leaves(graph.result, outputs)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(item, Tensor | dict) for item in value):
        return map_leaves(_as_tensor, tuple(value))
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value if value.flags.writeable and value.flags.c_contiguous else value.copy())
    if isinstance(value, list):
        array = np.array(value)
        return value if array.dtype.kind not in "biuf" else torch.tensor(array, dtype=_default_dtype(array))
    return value.item() if isinstance(value, np.generic) else value


def _default_dtype(array: np.ndarray) -> torch.dtype | None:
    return torch.get_default_dtype() if array.dtype == np.float64 else None


def _settings() -> tuple[Any, ...]:
    """Torch's global switches that change what a step computes."""
    return (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch._C._is_any_autocast_enabled() and tuple(map(torch.get_autocast_dtype, ("cpu", "cuda"))),
    )
