"""What a step rule sees, and how it is applied to one stream."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchtrace.optim.maths import Value, inner, zero_where

PER_GROUP = ("lr", "gamma", "lam")
Flag = bool | Tensor


class Transition(NamedTuple):
    """What the caller says about one step. With streams, a tensor is ``[B]``, and a number holds for all."""

    td_error: Any
    value: Any
    next_value: Any
    carry: Any
    done: Any
    active: Any


class Step(NamedTuple):
    """One transition of one stream, as a rule sees it."""

    grad: Value
    """g, the gradient of the value."""
    td_error: Value
    """δ."""
    decay: Value
    """d = γλ · carry, which may differ between groups."""
    value: Value
    next_value: Value


class Named:
    """A rule's state, or its options, as attributes."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: Value) -> None:
        if name not in vars(self):
            raise AttributeError(f"the rule sets {name!r}, which its weight_state and scalar_state lack")
        vars(self)[name] = value

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Value: ...


class RuleState(Named):
    """The rule rebinds these. Each is a vector if it is in ``weight_state``, and otherwise a number."""


class RuleOptions(Named):
    trace: str


class Rule(NamedTuple):
    change: Callable[[Step, RuleState, RuleOptions], Value]
    weight_state: tuple[str, ...]
    scalar_state: tuple[str, ...]
    episodic_state: tuple[str, ...]


class NonFiniteError(FloatingPointError):
    def __str__(self) -> str:
        return (
            "a TD error or gradient was not finite, and was kept out of the weights and traces. "
            "The usual causes are a step size that is too large and a NaN in the data."
        )


def fault_probe(grad: Value, transition: Transition, skip: Flag = False) -> Value:
    """A number that is finite only if the step is fit to use. A skipped step's gradient does not matter."""
    # Any NaN or infinity survives a sum, and squaring catches what would overflow a rule's averages.
    td_error, value, next_value, carry, _, _ = transition
    return td_error * td_error + carry + value + next_value + _select(skip, 0, inner(grad, grad))


def advance(
    rule: Rule, grad: Value, transition: Transition, state: dict[str, Value], options: RuleOptions, skip: Flag
) -> tuple[Value, dict[str, Value]]:
    """Return the weight change and the next state. A stream that is not ``active`` learns nothing.

    With ``skip`` nothing is learned, but time still passes: the trace decays, and ends with its episode.
    """
    td_error, value, next_value, carry, done, active = transition
    decay = options.gamma * options.lam * carry
    # Copies, since ``state.count += 1`` would otherwise change the old state too.
    after = RuleState(
        **{name: held.clone() if isinstance(held, Tensor) else held for name, held in state.items()}
    )
    change = rule.change(Step(grad, td_error, decay, value, next_value), after, options)
    if change is None:
        raise TypeError(f"{rule.change.__qualname__} must return the change in the weights")
    new = vars(after)
    if skip is not False:
        passed = {**state, "trace": decay * state["trace"], "old_value": next_value}
        change = _select(skip, 0, change)
        new = {name: _select(skip, passed[name], new[name]) for name in state}
    if active is not True:
        change = _select(active, change, 0)
        new = {name: _select(active, new[name], state[name]) for name in state}
    if done is not False:
        new |= {name: zero_where(new[name], done) for name in rule.episodic_state}
    return change, new


def _select(condition: Flag, chosen: Any, otherwise: Any) -> Any:
    """``torch.where`` that costs nothing when the condition is a plain bool."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)
