"""TDRC(λ). With β = 0 it is GTD(λ) in expectation, and at λ = 0 exactly TDC."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace.agents import Metrics, Now, Prediction, PredictionOptions, Task, Weights, errors
from torchtrace.algorithms.correction import Correction, CorrectionOptions, CorrectionState, Transition


class TDRCOptions(PredictionOptions, CorrectionOptions):
    method: Literal["tdrc_lambda"] = "tdrc_lambda"


class State(NamedTuple):
    weights: Weights
    correction: CorrectionState
    obs: Any
    """The last time step's, and its action's ratio."""
    ratio: Tensor


class TDRC(Prediction):
    Options = TDRCOptions

    def __init__(self, options: TDRCOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.correction = Correction(self, self.network, 1)

    def init(self) -> State:
        return State(self.initial_weights(), self.correction.init(self), self.blank_input(), self.zeros())

    def step(self, state: State, numbers: TDRCOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_value, next_grads = self.network.gradients(state.weights, now.obs)
        value, grads = self.network.gradients(state.weights, state.obs)
        h = self.correction.h.gradients(state.weights, state.obs)

        td_error = now.one_step(next_value, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, state.ratio * ~now.first)
        transition = Transition(td_error, grads, next_grads, h, ratio=state.ratio)
        weights, correction = self.correction.step(state.weights, state.correction, numbers, now, transition)

        action, ratio = self.choose(numbers, now)
        logged = errors(td_error, value, ~now.first) | {"losses/h": (h[0], ~now.first)}
        return State(weights, correction, now.obs, ratio), action, logged
