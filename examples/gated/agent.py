from typing import NamedTuple

import torch

from torchtrace.agents import Agent, Exploration, Fraction, TraceOptions, Traces
from torchtrace.policies import masked, select_action


class State(NamedTuple):
    weights: dict
    traces: dict
    obs: torch.Tensor  # of the last time step, as are the next two
    action: torch.Tensor
    gap: torch.Tensor


class AdvantageLearning(Agent):
    """Q(λ) that takes a share α of each action's gap off its target, which widens the gaps."""

    class Options(Exploration, TraceOptions):
        alpha: Fraction = 0.5

    def __init__(self, options, task, device):
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.traces = Traces(self.network, options)

    def init(self):
        weights, action = self.initial_weights(), self.zeros(dtype=torch.int64)
        return State(weights, self.traces.init(weights), self.blank_input(), action, self.zeros())

    def step(self, state, numbers, now):
        next_q = self.network(state.weights, now.obs)
        best = masked(next_q, now.mask).amax(-1)
        action, _ = numbers.choose(next_q, now.mask)

        value, grads = self.network.gradients(state.weights, state.obs, select_action, state.action)
        target = now.one_step(best, numbers.gamma) - numbers.alpha * state.gap
        step = dict(td_error=target - value, done=now.ended, active=~now.first, carry=(state.gap == 0) * 1.0)
        weights, traces = self.traces.step(state.weights, state.traces, grads, numbers, **step)

        gap = (best - select_action(next_q, action)).masked_fill(now.ended, 0)
        return State(weights, traces, now.obs, action, gap), action, {"charts/action_gap": (gap, ~now.ended)}
