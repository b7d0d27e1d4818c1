"""Streaming actor-critic with eligibility traces (Sutton & Barto, section 13.5)."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchtrace._checks import Scalar
from torchtrace._nest import Nest
from torchtrace.agents import metrics
from torchtrace.agents.base import Agent, Setup, overwrite
from torchtrace.agents.gradients import stream_gradients
from torchtrace.agents.prediction import state_value
from torchtrace.optim import TraceOptimizer
from torchtrace.policies import masked, sample, select_action
from torchtrace.returns.recursion import Steps


class Categorical:
    """The actor's outputs are logits."""

    def __init__(self, outputs: Tensor, mask: Tensor | None) -> None:
        log_pi = masked(outputs, mask).log_softmax(-1)
        self._pi = log_pi.exp()
        self._log_pi = log_pi if mask is None else torch.where(mask, log_pi, 0)

    def sample(self, noise: Tensor) -> Tensor:
        return sample(self._pi, noise)

    def log_probability(self, action: Tensor) -> Tensor:
        return select_action(self._log_pi, action)

    def entropy(self) -> Tensor:
        return -(self._pi * self._log_pi).sum(-1)


class Gaussian:
    """The actor's outputs are the means and then the deviations, as from ``networks.GaussianHead``."""

    def __init__(self, outputs: Tensor, mask: None = None) -> None:
        self._mean, self._deviation = outputs.chunk(2, -1)

    def sample(self, noise: Tensor) -> Tensor:
        return self._mean + self._deviation * noise

    def log_probability(self, action: Tensor) -> Tensor:
        return (0.5 - 0.5 * ((action - self._mean) / self._deviation).square()).sum(-1) - self.entropy()

    def entropy(self) -> Tensor:
        return (self._deviation.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


class ActorCriticAgent(Agent):
    """The model is the actor. Its trace follows ∇[log π + ``entropy`` · sign(δ) · H], and the critic's ∇v."""

    def __init__(
        self,
        setup: Setup,
        critic: nn.Module,
        actor_optimizer: TraceOptimizer,
        critic_optimizer: TraceOptimizer,
        entropy: Scalar,
    ) -> None:
        super().__init__(setup, *metrics.ERRORS, "losses/entropy")
        self.critic, self.entropy = critic.eval(), entropy
        self.actor_optimizer, self.critic_optimizer = actor_optimizer, critic_optimizer
        discrete = setup.task.action.categorical
        self._policy: Any = Categorical if discrete else Gaussian
        action = (
            torch.zeros_like(self.now.first, dtype=torch.int64)
            if discrete
            else torch.zeros_like(self.inbox.noise)
        )
        masks = () if self.now.mask is None else (torch.ones_like(self.now.mask),)
        self._last = (self._blank_input(), action, *masks)
        self.keep(
            critic=critic, critic_optimizer=critic_optimizer, actor_optimizer=actor_optimizer, last=self._last
        )
        self._step = self.compile(self._learn_and_act)

    def _respond(self) -> NDArray[Any]:
        return self._step().cpu().numpy()

    def _learn_and_act(self) -> Tensor:
        now, actor, gamma = self.now, self.model.network, self.critic_optimizer.param_groups[0]["gamma"]
        next_input = self._perceive()
        with torch.no_grad():
            next_value = self.critic(next_input)[:, 0]
        unit, active = self._reward_unit(), ~now.first
        steps = Steps(reward=now.reward / unit, terminated=now.terminated, truncated=now.truncated)
        value, critic_grads = stream_gradients(self.critic, state_value, self._last[0])
        td_error = steps.one_step(next_value, gamma) - value
        _, actor_grads = stream_gradients(actor, self._objective, self.entropy * td_error.sign(), *self._last)

        shared: dict[str, Any] = {"td_error": td_error, "done": steps.ended, "active": active}
        self.critic_optimizer.step(value=value, next_value=next_value, grads=critic_grads, **shared)
        self.actor_optimizer.step(grads=actor_grads, **shared)

        # Acting after the update keeps each action on-policy for the gradient that it will get.
        with torch.no_grad():
            policy = self._policy(actor(next_input), now.mask)
        action = policy.sample(self.inbox.noise)
        entropy = {"losses/entropy": (policy.entropy(), ~steps.ended)}
        self.tally.add(metrics.errors(td_error, value * unit, active) | entropy)
        overwrite(self._last, (next_input, action, now.mask)[: len(self._last)])
        return action

    def _objective(
        self, actor: nn.Module, bonus: Tensor, inputs: Nest, action: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        policy = self._policy(actor(inputs), mask)
        return (policy.log_probability(action) + bonus * policy.entropy()).sum()
