"""What a step rule sees and how it is applied to one stream, as pure functions."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torchtrace.optim.maths import Value, inner, join, zero_where
from torchtrace.optim.packing import Block
from torchtrace.optim.signal import Flag, Signal

PER_GROUP = ("lr", "gamma", "lam")


class NonFiniteError(FloatingPointError):
    def __str__(self) -> str:
        return (
            "a TD error or gradient was not finite, and was kept out of the weights and traces. "
            "The usual causes are a step size that is too large and a NaN in the data."
        )


class Step(NamedTuple):
    """One transition of one stream."""

    grad: Value
    """g, the gradient of the value."""
    td_error: Value
    """δ."""
    decay: Value
    """d = γλ · carry, which may differ between groups."""
    value: Value
    next_value: Value


Rule = Callable[[Step, SimpleNamespace, SimpleNamespace], Value]
"""``rule(step, state, options)`` rebinds the attributes of ``state`` and returns the weight change."""


def group_options(groups: list[dict[str, Any]], blocks: list[Block]) -> SimpleNamespace:
    """The options as a rule sees them."""
    options = SimpleNamespace(**groups[0])
    if len(groups) > 1:
        for name in PER_GROUP:
            setattr(options, name, join([groups[block.group][name] for block in blocks]))
    return options


def select(condition: Flag, chosen: Value, otherwise: Value) -> Value:
    """``torch.where`` that costs nothing when the condition is a plain bool."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def fault_probe(grad: Value, signal: Signal, skip: Flag = False) -> Value:
    """A number that is finite only if the step is fit to use. A skipped step's gradient does not matter."""
    # Any NaN or infinity survives a sum, and squaring catches what would overflow a rule's averages.
    numbers = signal.td_error * signal.td_error + signal.carry + signal.value + signal.next_value
    return numbers + select(skip, 0, inner(grad, grad))


def advance(
    rule: Rule,
    grad: Value,
    signal: Signal,
    state: dict[str, Value],
    options: SimpleNamespace,
    *,
    learn: Flag,
    skip: Flag,
) -> tuple[Value, dict[str, Value]]:
    """Return the weight change and the next state. Where ``learn`` is false, nothing changes.

    With ``skip`` nothing is learned, but time still passes: the trace decays, and ends with its episode.
    """
    decay, after = options.gamma * options.lam * signal.carry, SimpleNamespace(**state)
    update = rule(Step(grad, signal.td_error, decay, signal.value, signal.next_value), after, options)
    new = vars(after)
    if skip is not False:
        passed = {**state, "trace": decay * state["trace"], "old_value": signal.next_value}
        update, new = (
            zero_where(update, skip),
            {name: select(skip, passed[name], new[name]) for name in state},
        )
    if signal.done is not False:
        new["trace"] = zero_where(new["trace"], signal.done)
    if learn is not True:
        idle = learn ^ True
        update, new = (
            zero_where(update, idle),
            {name: select(learn, new[name], state[name]) for name in state},
        )
    return update, new
