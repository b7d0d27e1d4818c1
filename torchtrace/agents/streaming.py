"""The backward view: learn from each step as it happens, through eligibility traces."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.agents.base import Agent, Now
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.control import Control
from torchtrace.agents.parts.traces import TraceOptions, Traces
from torchtrace.nets.network import Weights
from torchtrace.optim.functional import TraceState
from torchtrace.policies import select_action
from torchtrace.returns import Trajectory
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class StreamingOptions(Control, TraceOptions, Centering):
    pass


class State(NamedTuple):
    weights: Weights
    traces: TraceState
    obs: Nest
    """This field and those below are of the last time step."""
    action: Tensor
    carry: Tensor
    backup_length: Tensor


class StreamingControl(Agent):
    """Sarsa(λ), Q(λ) and their relatives: δ bootstraps from the method's b′, and its c is the carry."""

    Options = StreamingOptions

    def __init__(self, options: StreamingOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.traces = Traces(self.network, options)

    def init(self) -> State:
        weights, action = self.initial_weights(), self.zeros(dtype=torch.int64)
        return State(
            weights, self.traces.init(weights), self.blank_input(), action, self.zeros(), self.zeros()
        )

    def step(self, state: State, numbers: StreamingOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_q = self.network(state.weights, now.obs)
        next_action, next_mu = numbers.choose(next_q, now.mask)
        # One step of every environment, laid out as a trajectory so that the forward view's code applies.
        path = Trajectory(
            reward=now.reward,
            terminated=now.terminated,
            truncated=now.truncated,
            next_q=next_q,
            next_pi=numbers.target_probabilities(next_q, now.mask),
            next_action=next_action,
            next_mu=next_mu,
            next_mask=now.mask,
        )
        backup, active = numbers.backup(path), ~now.first
        value, grads = self.network.gradients(state.weights, state.obs, select_action, state.action)
        bootstrap = backup.bootstrap
        if backup.baseline is not path.taken_value:
            # The trace brings in G′ − Q′, where this method asks for G′ − q′.
            missing = numbers.lam * backup.carry * (path.taken_value - backup.baseline)
            bootstrap = bootstrap + missing.masked_fill(path.ended, 0)
        td_error = path.one_step(bootstrap, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, active)
        weights, traces = self.traces.step(
            state.weights,
            state.traces,
            grads,
            numbers,
            td_error=td_error,
            done=path.ended,
            active=active,
            carry=state.carry,
            value=value,
            next_value=path.taken_value,
        )

        length = active * (1 + numbers.lam * state.carry * state.backup_length)
        logged = metrics.errors(td_error, value * numbers.reward_unit, active)
        logged |= metrics.backups((length, active), path, backup.carry)
        carry = (torch.zeros_like(value) + backup.carry).masked_fill(path.ended, 0)
        return State(weights, traces, now.obs, next_action, carry, length), next_action, logged

    def gauges(self, state: State) -> dict[str, float]:
        return {"traces/trace_norm": self.traces.norm(state.traces)}
