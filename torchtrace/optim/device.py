"""Runs a rule on tensors: compiled, on any device, over streams and across ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchtrace._checks import is_readable
from torchtrace.optim import distributed
from torchtrace.optim.layout import Layout
from torchtrace.optim.maths import join, split
from torchtrace.optim.packing import Block
from torchtrace.optim.rule import NonFiniteError, Rule, advance, fault_probe, group_options
from torchtrace.optim.signal import Flag, Signal

_STEPS_BETWEEN_CHECKS = 1000


class DeviceEngine:
    """Reads a value only on the CPU. Elsewhere it masks a non-finite step, and flags it for a later check."""

    def __init__(self, layout: Layout, *, shared: bool) -> None:
        self._layout, self._shared = layout, shared
        self._replicas_checked, self._unchecked_steps = False, 0

    def check_finite(self) -> None:
        self._unchecked_steps = 0
        if self._layout.non_finite:
            self._layout.non_finite.zero_()
            raise NonFiniteError

    def update(
        self,
        rule: Rule,
        groups: Any,
        signal: Signal,
        grads: Mapping[Tensor, Tensor] | None,
        scale: Any,
        skip: Flag,
    ) -> None:
        layout, compiling = self._layout, torch.compiler.is_compiling()
        blocks = layout.separate if compiling else layout.packed
        dense = dict(zip(layout.params, layout.dense_grads(grads), strict=True))
        flat = [block.gather([dense[param] for param in block.params]) for block in blocks]
        if not isinstance(signal.td_error, Tensor):
            td_error, value, next_value = torch.tensor(signal[:3], dtype=layout.dtype)
            signal = signal._replace(td_error=td_error, value=value, next_value=next_value)
        if scale is not None:
            flat = [grad / scale for grad in flat]
        probe = self._for_each_stream(lambda grads, signal: fault_probe(join(grads), signal, skip))
        faulty = ~(probe(flat, signal).abs() < torch.inf) & signal.active
        shared = self._shared and distributed.has_peers()
        if shared:
            if not self._replicas_checked:
                distributed.check_replicas(layout.params)
                self._replicas_checked = True
            faulty = faulty | distributed.on_any_rank(faulty.any())
        learn = signal.active
        if not is_readable(faulty):
            layout.non_finite.logical_or_(faulty.any())
            learn = ~faulty & learn
        elif faulty.any():
            raise NonFiniteError

        updates = self._advance(rule, groups, blocks, flat, signal, learn, skip)
        layout.step.add_(learn.any() if isinstance(learn, Tensor) else int(learn))
        for block, update in zip(
            blocks, distributed.mean_over_ranks(updates) if shared else updates, strict=True
        ):
            block.add_to_params(update)
        if not faulty.is_cpu and not compiling:
            self._unchecked_steps += 1
            if self._unchecked_steps >= _STEPS_BETWEEN_CHECKS:
                self.check_finite()

    def _advance(
        self,
        rule: Rule,
        groups: Any,
        blocks: list[Block],
        grads: list[Tensor],
        signal: Signal,
        learn: Flag,
        skip: Flag,
    ) -> Sequence[Tensor]:
        """Move the state on by one step, and return each block's change in the weights."""
        layout, options = self._layout, group_options(groups, blocks)

        def one_stream(
            grads: Any, vectors: Any, scalars: Any, signal: Signal, learn: Flag
        ) -> tuple[Any, Any]:
            state = {**{name: join(parts) for name, parts in vectors.items()}, **scalars}
            update, state = advance(rule, join(grads), signal, state, options, learn=learn, skip=skip)
            return split(update), {name: split(vector) for name, vector in state.items()}

        vectors = {name: [block.state[name] for block in blocks] for name in blocks[0].state}
        updates, state = self._for_each_stream(one_stream)(grads, vectors, layout.scalars, signal, learn)
        if layout.streams:
            updates = [update.mean(0) for update in updates]

        # A decaying float would stick at a denormal, which is slow on some CPUs; flush it while copying.
        tiny = torch.finfo(layout.dtype).tiny
        for name, parts in vectors.items():
            for held, new in zip(parts, state[name], strict=True):
                torch.hardshrink(new, tiny, out=held)
        for name, held in layout.scalars.items():
            held.copy_(state[name][0])
        return updates

    def _for_each_stream(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def over_streams(*args: Any) -> Any:
            in_dims = tree_map(lambda leaf: 0 if isinstance(leaf, Tensor) else None, args)
            return torch.vmap(function, in_dims)(*args)

        return over_streams if self._layout.streams else function
