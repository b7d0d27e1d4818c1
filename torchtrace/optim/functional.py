"""A step rule on tensors, from state to state. The agents and the adapter both stand on it."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchtrace._arrays import FUSING
from torchtrace.optim.rule import PER_GROUP, Flag, Rule, RuleOptions, Transition, advance, fault_probe
from torchtrace.optim.vector import Vector, pack, parts_like, unpack

TraceState = dict[str, Any]
"""By name: a tuple with a tensor for each weight, or one tensor. With streams, they come first in each."""

# Above this size, copying a tensor into a pack costs more than the calls that it saves.
_LARGEST_PACKED = 1 << 15


def state_dtype(weights: Sequence[Tensor]) -> torch.dtype:
    """Traces are sums of many small terms, so they are never narrower than float32."""
    return torch.float64 if any(weight.dtype == torch.float64 for weight in weights) else torch.float32


def initial_state(rule: Rule, weights: Sequence[Tensor], streams: tuple[int, ...]) -> TraceState:
    def zeros(shape: Sequence[int]) -> Tensor:
        return torch.zeros((*streams, *shape), dtype=state_dtype(weights), device=weights[0].device)

    vectors = {name: tuple(zeros(weight.shape) for weight in weights) for name in rule.weight_state}
    return {**vectors, **{name: zeros(()) for name in rule.scalar_state}}


def apply_rule(
    rule: Rule,
    state: TraceState,
    grads: Sequence[Tensor],
    transition: Transition,
    groups: Sequence[dict[str, Any]],
    *,
    streams: bool,
    skip: Flag = False,
    reduction: str = "mean",
) -> tuple[list[Tensor], TraceState]:
    """The change in each weight, over all streams, and the next state.

    ``groups`` has the options for each weight. Weights of one group share one dict.
    """
    packs = _packs(state["trace"], groups)
    is_grouped = any(group is not groups[0] for group in groups)
    own = {
        name: [groups[ks[0]][name] for ks in packs] if is_grouped else [groups[0][name]] for name in PER_GROUP
    }
    own = tree_map(lambda value: value.to(grads[0]) if is_per_stream(value) else value, own)

    def packed(tensors: Sequence[Tensor]) -> Vector:
        return Vector([pack([tensors[k] for k in ks]) if len(ks) > 1 else tensors[ks[0]] for ks in packs])

    def one_stream(grads: Any, state: TraceState, transition: Transition, own: Any) -> tuple[Any, TraceState]:
        options = groups[0] | {
            name: Vector(values) if is_grouped else values[0] for name, values in own.items()
        }

        def unpacked(parts: list[Tensor]) -> tuple[Tensor, ...]:
            pieces = [
                unpack(part, [grads[k] for k in ks]) if len(ks) > 1 else [part]
                for part, ks in zip(parts, packs, strict=True)
            ]
            return tuple(piece for group in pieces for piece in group)

        grad, old = packed(grads), {name: packed(state[name]) for name in rule.weight_state}
        scalars = {name: state[name] for name in rule.scalar_state}
        change, new = advance(rule, grad, transition, {**old, **scalars}, RuleOptions(**options), skip)
        if any(isinstance(new[name], Vector) for name in scalars):
            raise TypeError("the rule keeps a vector in its scalar_state")
        # A decaying float would stick at a denormal, which is slow on some CPUs.
        tiny = torch.finfo(grads[0].dtype).tiny
        return unpacked(parts_like(change, grad.parts)), {
            **{n: unpacked([p.hardshrink(tiny) for p in parts_like(new[n], grad.parts)]) for n in old},
            **{name: parts_like(new[name], [state[name]])[0] for name in scalars},
        }

    changes, state = _over_streams(one_stream, streams)(grads, state, transition, own)
    return [getattr(change, reduction)(0) if streams else change for change in changes], state


def is_faulty(grads: Sequence[Tensor], transition: Transition, *, streams: bool, skip: Flag) -> Tensor:
    """Whether each active stream's step holds a number that is not finite."""
    probe = _over_streams(lambda grads, transition: fault_probe(Vector(grads), transition, skip), streams)
    return ~probe(grads, transition).isfinite() & transition.active


def end_episodes(rule: Rule, state: TraceState, ended: Tensor) -> TraceState:
    """Clear the episodic state of the streams that have ``ended``."""

    def cleared(held: Tensor) -> Tensor:
        return held.masked_fill(ended.view(ended.shape + (1,) * (held.ndim - ended.ndim)), 0)

    return state | {name: tree_map(cleared, state[name]) for name in rule.episodic_state}


def is_per_stream(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def trace_norm(state: TraceState, streams: tuple[int, ...]) -> Tensor:
    return torch.stack([trace.reshape(*streams, -1).norm(dim=-1) for trace in state["trace"]]).norm(dim=0)


def _packs(traces: Sequence[Tensor], groups: Sequence[dict[str, Any]]) -> list[list[int]]:
    """Runs of small weights, which then cost one call between them. Inductor fuses better without."""

    def key(index: int) -> object:
        is_alone = FUSING.get() or traces[index].numel() > _LARGEST_PACKED
        return index if is_alone else (id(groups[index]),)

    return [list(run) for _, run in groupby(range(len(traces)), key)]


def _over_streams(function: Callable[..., Any], streams: bool) -> Callable[..., Any]:
    def mapped(*args: Any) -> Any:
        in_dims = tree_map(lambda leaf: 0 if is_per_stream(leaf) else None, args)
        return torch.vmap(function, in_dims, randomness="different")(*args)

    return mapped if streams else function
