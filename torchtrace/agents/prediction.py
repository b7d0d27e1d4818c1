"""Learning the state values of a fixed policy: what both views share, and the backward view."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchtrace._nest import Nest
from torchtrace.agents import metrics
from torchtrace.agents.base import Agent, Setup, overwrite
from torchtrace.agents.gradients import stream_gradients
from torchtrace.optim import TraceOptimizer
from torchtrace.policies import Fixed, sample, select_action
from torchtrace.returns.recursion import Steps


class PredictionAgent(Agent):
    """Follows ``behaviour`` and estimates the values of ``target``, with a network of one output."""

    def __init__(self, setup: Setup, behaviour: Fixed, target: Fixed, optimizer: TraceOptimizer) -> None:
        super().__init__(setup, *metrics.ERRORS)
        self.behaviour, self.target, self.optimizer = behaviour, target, optimizer
        self.keep(optimizer=optimizer)

    @torch.no_grad()
    def _look(self) -> tuple[Nest, Tensor, Tensor, Tensor, Tensor]:
        """The network's input, its value, the next action, and that action's π and μ."""
        inputs, noise = self._perceive(), self.inbox.noise
        pi, mu = self.target(noise, self.now.mask), self.behaviour(noise, self.now.mask)
        action = sample(mu, noise)
        return (
            inputs,
            self.model.network(inputs)[:, 0],
            action,
            select_action(pi, action),
            select_action(mu, action),
        )


class TracePrediction(PredictionAgent):
    """TD(λ). Off-policy it is eq. 12.24's z ← ρ(γλz + g), with each ρ moved into δ and the next carry."""

    def __init__(self, setup: Setup, behaviour: Fixed, target: Fixed, optimizer: TraceOptimizer) -> None:
        super().__init__(setup, behaviour, target, optimizer)
        self._input = self._blank_input()
        self._ratio, self._carry, self._reached = (torch.ones_like(self.now.reward) for _ in range(3))
        self.keep(last=(self._input, self._ratio, self._carry, self._reached))
        self._step = self.compile(self._learn_and_act)

    def _respond(self) -> NDArray[Any]:
        return self._step().cpu().numpy()

    def _learn_and_act(self) -> Tensor:
        now, active, options = self.now, ~self.now.first, self.optimizer.param_groups[0]
        next_input, next_value, action, pi, mu = self._look()
        steps = Steps(reward=now.reward, terminated=now.terminated, truncated=now.truncated)
        value, grads = stream_gradients(self.model.network, state_value, self._input)
        td_error = steps.one_step(next_value, options["gamma"]) - value
        corrected = self._ratio * td_error
        if options["trace"] == "dutch":
            # The online forward view centres on the value that the state had when it was reached.
            corrected = corrected + (1 - self._ratio) * (self._reached - value)
        self.optimizer.step(
            td_error=corrected,
            done=steps.ended,
            carry=self._carry,
            value=value,
            next_value=next_value,
            grads=grads,
            active=active,
        )
        self.tally.add(metrics.errors(td_error, value, active))
        overwrite((self._carry, self._reached), (self._ratio, next_value))
        overwrite((self._input, self._ratio), (next_input, (pi / mu).masked_fill(steps.ended, 1)))
        return action


def state_value(network: nn.Module, inputs: Nest) -> Tensor:
    return network(inputs).sum()
