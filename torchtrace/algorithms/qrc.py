"""QRC(λ): Watkins's Q(λ) with a regularised gradient correction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtrace.agents import Agent, Centering, Exploration, Metrics, Now, Task, Weights, errors
from torchtrace.algorithms.correction import Correction, CorrectionOptions, CorrectionState, Transition
from torchtrace.policies import masked, select_action


class QRCOptions(Exploration, CorrectionOptions, Centering):
    pass


class State(NamedTuple):
    weights: Weights
    correction: CorrectionState
    obs: Any
    """This field and those below are of the last time step."""
    action: Tensor
    was_greedy: Tensor


class QRC(Agent):
    Options = QRCOptions

    def __init__(self, options: QRCOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.correction = Correction(self, self.network, task.actions)

    def init(self) -> State:
        correction = self.correction.init(self)
        return State(
            self.initial_weights(), correction, self.blank_input(), self.blank_action(), self.zeros()
        )

    def step(self, state: State, numbers: QRCOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_q = masked(self.network(state.weights, now.obs), now.mask)
        action, _ = numbers.choose(next_q, now.mask)
        best, next_grads = self.network.gradients(state.weights, now.obs, select_action, next_q.argmax(-1))
        value, grads = self.network.gradients(state.weights, state.obs, select_action, state.action)
        h = self.correction.h.gradients(state.weights, state.obs, select_action, state.action)

        td_error = now.one_step(best, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, ~now.first)
        transition = Transition(td_error, grads, next_grads, h, carry=state.was_greedy)
        weights, correction = self.correction.step(state.weights, state.correction, numbers, now, transition)

        is_greedy = (select_action(next_q, action) == next_q.amax(-1)).to(value.dtype)
        logged = errors(td_error, value * numbers.reward_unit, ~now.first) | {"losses/h": (h[0], ~now.first)}
        return State(weights, correction, now.obs, action, is_greedy), action, logged
