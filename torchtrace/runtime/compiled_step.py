"""``CompiledStep``, for steps in users' own loops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.runtime import arguments
from torchtrace.runtime.backend import Backend, CompileError, Mode, Program, UnsettledError, checked_trace
from torchtrace.runtime.tracing import Graph

# A build takes seconds, so a step that keeps needing new ones is better not compiled.
_CALLS_WORTH_A_BUILD = 100
_MOST_WASTED_BUILDS = 3
_MOST_VARIANTS = 32


class CompiledStep:
    """Calls ``step`` through Inductor, which compiles it at the first call and caches it on disk.

    ``step`` may use any modules, optimizers and tensors that it can reach, and may take gradients.
    It must change tensors only in place, and neither read nor branch on their values. Its Python runs
    once. If anything that it used then changes, it is built again, so a number that often changes has to
    be a tensor or an argument.

    Args:
        step: takes tensors, numbers, arrays and lists, or dicts and tuples of them. It returns tensors.
            Arrays and lists reach it as tensors, and so do numbers unless that changes its result.
        mode: False runs eagerly. "tape" replays the traced step without a compiler, or runs eagerly if
            it cannot. "auto" logs the reason and does the same where True would raise.
        recompute: work intermediate values out again rather than store them, which is quicker when
            they would not fit in the CPU's caches.
    """

    unwatched = True

    def __init__(self, step: Callable[..., Any], mode: Mode = True, *, recompute: bool = False) -> None:
        self.__wrapped__, self._backend = step, Backend(mode, recompute=recompute)
        self._variants: dict[Any, list[_Variant]] = {}
        self._number_types: arguments.NumberTypes | None = None
        self._result_dtypes: Nest = None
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
        if not _are_tensors(args):
            args = arguments.as_tensors(args)
        values, nesting = list(args), ""
        if not _are_tensors(args):
            values = arguments.with_number_types(leaves(args), self._number_types or {})
            nesting = arguments.structure(args)
        if self._backend.mode is False:
            return self.__wrapped__(*args)
        # Machine code trusts its inputs, so each layout of the arguments gets its own.
        layouts = [(v.shape, v.stride(), v.dtype, v.device) if isinstance(v, Tensor) else v for v in values]
        variants = self._variants.setdefault((nesting, _settings(), *layouts), [])
        variant = next((variant for variant in variants if variant.change() is None), None)
        if variant is None and variants:
            if variants[0].is_unaffected():
                variant = variants[0]
            else:
                self._count_a_rebuild(variants)
        if variant is None:
            return self._build(variants, args, values) if self._backend.mode else self.__wrapped__(*args)
        return self.__wrapped__(*args) if variant.is_aliased(values) else variant(values)

    def _count_a_rebuild(self, variants: list["_Variant"]) -> None:
        """One earlier build is kept, for a switch such as ``train()`` and ``eval()``."""
        self._wasted_builds = self._wasted_builds + 1 if variants[0].calls < _CALLS_WORTH_A_BUILD else 0
        if self._wasted_builds > _MOST_WASTED_BUILDS:
            advice = "make it a tensor that changes in place, or an argument"
            self._backend.give_up(RuntimeError(f"{variants[0].change()} keeps changing: {advice}"))
        self._has_settled = False
        del variants[1:]

    def _build(self, variants: list["_Variant"], args: tuple[Any, ...], values: list[Any]) -> Any:
        # Stand-ins keep an argument apart from the same tensor passed twice or also used as state.
        stand_ins = [value.detach() if isinstance(value, Tensor) else value for value in values]
        step = partial(self._traced, args, stand_ins)
        tries_numbers = self._number_types is None and any(type(value) in (int, float) for value in values)
        try:
            if len(self._variants) > _MOST_VARIANTS:
                raise RuntimeError("its arguments keep changing in shape, or in a value that it branches on")
            if tries_numbers:
                self._number_types, self._result_dtypes = arguments.safe_number_types(
                    partial(self._trace, args, stand_ins)
                )
                program = None
            else:
                program = self._backend.build(
                    step, self.__wrapped__, list(filter(torch.is_tensor, stand_ins))
                )
        except CompileError:
            raise
        except Exception as error:
            return self._fall_back(error, args)
        if program is not None:
            variants.insert(0, _Variant(program, stand_ins, self._backend.retracer(step, self.__wrapped__)))
        elif not tries_numbers:
            self._backend.mode = False
        return self(*args)

    def _traced(self, args: tuple[Any, ...], values: list[Any]) -> Any:
        result = self.__wrapped__(*arguments.refilled(args, values))
        if self._number_types and arguments.structure(result) == arguments.structure(self._result_dtypes):
            return arguments.refilled(result, leaves(map_leaves(Tensor.to, result, self._result_dtypes)))
        return result

    def _trace(self, args: tuple[Any, ...], values: list[Any], types: arguments.NumberTypes) -> Graph:
        step = partial(self._traced, args, arguments.with_number_types(values, types))
        return checked_trace(step, self.__wrapped__, for_inductor=False)[0]

    def _fall_back(self, error: Exception, args: tuple[Any, ...]) -> Any:
        if isinstance(error, UnsettledError) and not self._has_settled:
            # Optimizers and lazy layers set themselves up in their first real step.
            self._has_settled = True
            return self.__wrapped__(*args)
        if self._backend.mode is True:
            self._backend.give_up(error)
        # A fault in the step itself should show as that, and not as a failure to compile.
        result = self.__wrapped__(*args)
        self._backend.give_up(error)
        return result


class _Variant:
    """The step as built for one layout of its arguments."""

    def __init__(self, program: Program, stand_ins: list[Any], retrace: Callable[[], Graph]) -> None:
        self._program, self._retrace, self.calls = program, retrace, 0
        sources, inputs = {id(value): index for index, value in enumerate(stand_ins)}, program.graph.inputs
        self._slots = [(slot, sources[id(t)]) for slot, t in enumerate(inputs) if id(t) in sources]
        self._standing = [tensor for tensor in inputs if id(tensor) not in sources]
        self._guards = TensorGuards(*self._standing, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        written = [inputs[slot] for slot in program.graph.written]
        self._writes_an_argument = any(id(tensor) in sources for tensor in written)
        self._exclusive = set(map(_address, self._standing if self._writes_an_argument else written)) - {0}

    def change(self) -> str | None:
        if not self._guards.check(*self._standing):
            return "a tensor's shape, dtype, device or requires_grad"
        return self._program.watch.change()

    def is_unaffected(self) -> bool:
        is_intact = self._guards.check(*self._standing)
        return is_intact and self._program.watch.dismiss(lambda: self._retrace().is_like(self._program.graph))

    def is_aliased(self, values: list[Any]) -> bool:
        """Whether an argument shares memory that the step writes, which a graph takes to be apart."""
        addresses = [_address(values[source]) for _, source in self._slots]
        is_repeated = self._writes_an_argument and len(set(addresses)) < len(addresses)
        return is_repeated or not self._exclusive.isdisjoint(addresses)

    def __call__(self, values: list[Any]) -> Any:
        self.calls += 1
        run, graph, _ = self._program
        inputs = graph.inputs.copy()
        for slot, source in self._slots:
            inputs[slot] = values[source]
        outputs = run(inputs)
        return outputs[0] if graph.result == 0 else arguments.refilled(graph.result, outputs)


def _are_tensors(args: tuple[Any, ...]) -> bool:
    return all(type(value) is Tensor for value in args)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _settings() -> tuple[Any, ...]:
    """Torch's global switches that change what a step computes."""
    return (
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch._C._is_any_autocast_enabled() and tuple(map(torch.get_autocast_dtype, ("cpu", "cuda"))),
    )
