"""Runs a rule over an optimizer's blocks and streams, and stores the new state."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchtrace.optim.blocks import join, split
from torchtrace.optim.layout import Layout
from torchtrace.optim.packing import Block
from torchtrace.optim.rule import Flag, Rule, Step, advance, negate, select
from torchtrace.optim.signal import Signal

PER_GROUP = ("lr", "gamma", "lam")


def finite_streams(signal: Signal, grads: list[Tensor], skip: Flag) -> Tensor:
    """Whether each stream's step is fit to use. The gradient of a skipped step does not matter."""
    # Any NaN or infinity survives a sum, and squaring catches what would overflow a rule's averages.
    probe = signal.td_error * signal.td_error + signal.carry
    if signal.value is not signal.td_error:
        probe = probe + signal.value + signal.next_value
    for grad in grads:
        flat = grad if grad.ndim == probe.ndim + 1 else grad.reshape(*probe.shape, -1)
        probe = probe + select(skip, 0, torch.linalg.vecdot(flat, flat))
    return probe.abs() < torch.inf


def advance_state(
    rule: Rule,
    groups: list[dict[str, Any]],
    layout: Layout,
    blocks: list[Block],
    grads: list[Tensor],
    signal: Signal,
    *,
    learn: Flag,
    skip: Flag,
) -> Sequence[Tensor]:
    """Move the state on by one step, and return each block's change in the weights."""
    options = SimpleNamespace(**groups[0])
    if len(groups) > 1:
        for name in PER_GROUP:
            setattr(options, name, join([groups[block.group][name] for block in blocks]))

    def one_stream(
        grads: list[Tensor],
        vectors: dict[str, list[Tensor]],
        scalars: dict[str, Tensor],
        signal: Signal,
        learn: Flag,
    ) -> tuple[Sequence[Tensor], dict[str, Sequence[Tensor]]]:
        decay = options.gamma * options.lam * signal.carry
        step = Step(join(grads), signal.td_error, decay, signal.value, signal.next_value)
        state = {**{name: join(parts) for name, parts in vectors.items()}, **scalars}
        learns, skips = (learn, False) if skip is False else (learn & negate(skip), learn & skip)
        update, state = advance(rule, step, state, options, done=signal.done, learn=learns, skip=skips)
        return split(update), {name: split(vector) for name, vector in state.items()}

    vectors = {name: [block.state[name] for block in blocks] for name in blocks[0].state}
    arguments = (grads, vectors, layout.scalars, signal, learn)
    if blocks[0].streams:
        in_dims = (0, 0, 0, Signal(*map(_stream_dim, signal)), _stream_dim(learn))
        updates, state = torch.vmap(one_stream, in_dims)(*arguments)
        updates = [update.mean(0) for update in updates]
    else:
        updates, state = one_stream(*arguments)

    # A decaying float would stick at a denormal, which is slow on some CPUs; flush it while copying.
    tiny = torch.finfo(layout.dtype).tiny
    for name, parts in vectors.items():
        for held, new in zip(parts, state[name], strict=True):
            torch.hardshrink(new, tiny, out=held)
    for name, held in layout.scalars.items():
        held.copy_(state[name][0])
    layout.step.add_(1)
    return updates


def _stream_dim(argument: Any) -> Any:
    return 0 if isinstance(argument, Tensor) else None
