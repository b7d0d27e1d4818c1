"""The backward view: learn from each step as it happens, through eligibility traces."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchtrace._nest import Nest
from torchtrace.agents import metrics
from torchtrace.agents.base import Agent, Setup, overwrite
from torchtrace.agents.control import Control
from torchtrace.agents.gradients import stream_gradients
from torchtrace.optim import TraceOptimizer
from torchtrace.policies import probabilities, select_action
from torchtrace.returns import Trajectory


class StreamingAgent(Agent):
    """Sarsa(λ), Q(λ) and their relatives: δ bootstraps from the method's b′, and its c is the carry."""

    def __init__(self, setup: Setup, control: Control, optimizer: TraceOptimizer) -> None:
        super().__init__(setup, *metrics.ERRORS, *metrics.BACKUPS)
        self.control, self.optimizer = control, optimizer
        self._input = self._blank_input()
        self._action = torch.zeros_like(self.now.first, dtype=torch.int64)
        self._carry, self._length = torch.zeros_like(self.now.reward), torch.zeros_like(self.now.reward)
        self.keep(optimizer=optimizer, last=(self._input, self._action, self._carry, self._length))
        self._shared_action = self._action.numpy() if self._action.is_cpu else None
        self._step = self.compile(self._learn_and_act)

    def _respond(self) -> NDArray[Any]:
        self._step()
        return self._action.cpu().numpy() if self._shared_action is None else self._shared_action

    def _learn_and_act(self) -> None:
        now, network, options = self.now, self.model.network, self.optimizer.param_groups[0]
        next_input = self._perceive()
        with torch.no_grad():
            next_q = network(next_input)
        next_action, next_mu = self.control.choose(next_q, now.mask, self.inbox.noise)

        # One step of every environment, laid out as a trajectory so that the forward view's code applies.
        unit = self._reward_unit()
        path = Trajectory(
            reward=now.reward / unit,
            terminated=now.terminated,
            truncated=now.truncated,
            next_q=next_q,
            next_pi=probabilities(self.control.target, next_q, now.mask),
            next_action=next_action,
            next_mu=next_mu,
            next_mask=now.mask,
        )
        backup = self.control.backup(path, now.obs, next_action)
        value, grads = stream_gradients(network, _action_value, self._input, self._action)
        td_error = path.one_step(backup.bootstrap, options["gamma"]) - value
        active = ~now.first
        self.optimizer.step(
            td_error=td_error,
            done=path.ended,
            carry=self._carry,
            value=value,
            next_value=path.taken_value,
            grads=grads,
            active=active,
        )

        length = active * (1 + options["lam"] * self._carry * self._length)
        self.tally.add(
            metrics.errors(td_error, value * unit, active)
            | metrics.backups(length, active, path, backup.carry)
        )
        carry = (torch.zeros_like(value) + backup.carry).masked_fill(path.ended, 0)
        overwrite(
            (self._input, self._action, self._carry, self._length), (next_input, next_action, carry, length)
        )


def _action_value(network: nn.Module, inputs: Nest, action: Tensor) -> Tensor:
    return select_action(network(inputs), action).sum()
