"""Emphatic TD(λ) (Sutton & Barto, section 12.11), with an interest of 1 in every state.

F ← γ ρ_before F + 1      M = λ + (1 − λ) F      z ← ρ(γλz + M∇v)      w ← w + αδz
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace.agents import (
    Descent,
    DescentOptions,
    Fraction,
    Metrics,
    Now,
    Prediction,
    PredictionOptions,
    Task,
    Weights,
    errors,
    weighted,
)


class EmphaticOptions(PredictionOptions, DescentOptions):
    default_optimizer = "sgd"

    method: Literal["emphatic_td"] = "emphatic_td"
    lam: Fraction = 0.8


class State(NamedTuple):
    weights: Weights
    optimizer: dict[str, Any]
    trace: Weights
    obs: Any
    """The last time step's, its F, and its action's ratio."""
    follow_on: Tensor
    ratio: Tensor


class EmphaticTD(Prediction):
    Options = EmphaticOptions

    def __init__(self, options: EmphaticOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.descent = Descent(self.network, options)

    def init(self) -> State:
        trace = self.blank_traces(self.network)
        return State(self.initial_weights(), {}, trace, self.blank_input(), self.zeros(), self.zeros())

    def step(self, state: State, numbers: EmphaticOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_value = self.network(state.weights, now.obs)[:, 0]
        value, grads = self.network.gradients(state.weights, state.obs)
        # A first time step has no transition, so it clears the trace and F.
        ratio, emphasis = state.ratio * ~now.first, numbers.lam + (1 - numbers.lam) * state.follow_on
        td_error = now.one_step(next_value, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, ratio)
        trace = weighted(
            (ratio * numbers.gamma * numbers.lam, state.trace), (ratio * emphasis, grads), decays=True
        )
        change = weighted((td_error, trace))
        weights, optimizer = self.descent.follow(state.weights, state.optimizer, change, numbers, ~now.first)

        follow_on = numbers.gamma * ratio * state.follow_on + 1
        action, next_ratio = self.choose(numbers, now)
        logged = errors(td_error, value, ~now.first) | {"traces/emphasis": (emphasis, ~now.first)}
        return State(weights, optimizer, trace, now.obs, follow_on, next_ratio), action, logged
