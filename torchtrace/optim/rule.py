"""What a step rule sees and how it is applied to one stream, as pure functions."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtrace.optim.blocks import join, split

Flag = bool | Tensor


class Step(NamedTuple):
    """One transition of one stream. ``grad`` and ``decay`` act as vectors over all the weights."""

    grad: Tensor
    """g, the gradient of the value."""
    td_error: Tensor
    """δ."""
    decay: Tensor
    """d = γλ · carry."""
    value: Tensor
    next_value: Tensor


Rule = Callable[[Step, SimpleNamespace, SimpleNamespace], Tensor]
"""``rule(step, state, options)`` rebinds the attributes of ``state`` and returns the weight change."""


def select(condition: Flag, chosen: Any, otherwise: Any) -> Any:
    """``torch.where`` that costs nothing when the condition is a plain bool."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def running_mean(mean: Tensor, sample: Tensor, count: Tensor) -> Tensor:
    """A bias-corrected exponential average, given ``count`` ← β · count + 1."""
    return torch.lerp(mean, sample, count.reciprocal())


def advance(
    rule: Rule,
    step: Step,
    state: dict[str, Tensor],
    options: SimpleNamespace,
    *,
    done: Flag,
    learn: Flag,
    skip: Flag,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the weight change and the next state.

    Where ``learn`` is false nothing changes, except that with ``skip`` time still passes: the
    trace decays, and ends with its episode, as if the gradient had been zero.
    """
    after = SimpleNamespace(**state)
    update = rule(step, after, options)
    new = vars(after)
    if learn is not True:
        idle = dict(state)
        if skip is not False:
            idle["trace"] = select(skip, step.decay * state["trace"], state["trace"])
            if "old_value" in state:
                idle["old_value"] = select(skip, step.next_value, state["old_value"])
        new = {name: select(learn, new[name], idle[name]) for name in state}
        update = _unless(negate(learn), update)
        done = done & (learn | skip)
    new["trace"] = _unless(done, new["trace"])
    return update, new


def negate(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def _unless(clear: Flag, vector: Tensor) -> Tensor:
    if clear is False:
        return vector
    return join([torch.zeros_like(p) if clear is True else p.masked_fill(clear, 0) for p in split(vector)])
