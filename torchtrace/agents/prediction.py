"""Learning the state values of a fixed policy: what both views share, and the backward view."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace._nest import Nest, leaves
from torchtrace.agents.base import Agent, Now
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.traces import TraceOptions, Traces
from torchtrace.errors import UsageError
from torchtrace.nets.network import Weights
from torchtrace.optim.functional import TraceState
from torchtrace.options import Fraction, without_effect
from torchtrace.policies import Fixed, sample, select_action
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task

Followed = Callable[[Nest, Tensor | None], Tensor]
"""From raw observations and a mask to the probabilities of the actions."""


class PredictionOptions(Centering):
    behaviour_probs: list[Fraction] | None = None
    target_probs: list[Fraction] | None = None
    behaviour: str | None = None
    target: str | None = None
    behaviour_epsilon: Fraction = 0.1

    def unused(self, task: Task | None) -> dict[str, str]:
        return (
            super().unused(task)
            | {"normalize.rewards": f"algo={self.algo}"}
            | without_effect(self.behaviour, f"behaviour={self.behaviour}", "behaviour_probs")
            | without_effect(self.target, f"target={self.target}", "target_probs")
            | without_effect(not self.behaviour, "behaviour=null", "behaviour_epsilon")
        )

    @property
    def scales_rewards(self) -> bool:
        return False

    def policies(self, actions: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The behaviour policy's probabilities, and the target policy's."""
        if self.behaviour_probs is None:
            behaviour = torch.full((actions,), 1 / actions, device=device)
        else:
            behaviour = torch.as_tensor(self.behaviour_probs, device=device)
        if self.target_probs is None:
            return behaviour, behaviour
        return behaviour, torch.as_tensor(self.target_probs, device=device)


class Prediction(Agent):
    """Follows the behaviour policy and estimates the target policy's values, with a network of one output."""

    def __init__(self, options: PredictionOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        behaviour, target = options.policies(task.actions, torch.device("cpu"))
        for key, shares in (("behaviour_probs", behaviour), ("target_probs", target)):
            if len(shares) != task.actions or abs(shares.sum() - 1) > 0.011:
                raise UsageError(
                    f"{key}: needs {task.actions} probabilities that sum to 1, got {getattr(options, key)}"
                )
            if task.masked and not shares.all():
                raise UsageError(f"{key}: must all be above 0, since a mask may forbid every other action")
        if target[behaviour == 0].any() and not options.target:
            raise UsageError("behaviour_probs: must cover target_probs, but never takes one of its actions")
        self.target_policy = target / target.sum()
        self.network = self.add_network("network", 1)
        self.followed: dict[str, Followed] = {}
        """The policies that ``behaviour=`` and ``target=`` name, which the run puts here."""

    def choose(self, numbers: Any, now: Now) -> tuple[Tensor, Tensor]:
        """The next action, and its ratio π/μ."""
        noise = numbers.random.exponential(numbers.num_envs, self.task.actions)
        mu, pi = self.policies(numbers, now.raw.obs, now.mask)
        if self.followed:
            for key, shares in (("behaviour", mu), ("target", pi)):
                is_proper = ((shares.sum(-1) - 1).abs() < 0.011) & (shares >= 0).all(-1)
                numbers.require(
                    is_proper | now.terminated,
                    f"{key}: must give probabilities that sum to 1 over the allowed actions",
                )
            covers = ((mu > 0) | (pi == 0)).all(-1) | now.terminated
            numbers.require(
                covers, "behaviour: must cover the target policy, but never takes one of its actions"
            )
        action = sample(mu, noise)
        return action, (select_action(pi, action) / select_action(mu, action)).masked_fill(now.ended, 1)

    def policies(self, numbers: Any, obs: Nest, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """μ and π for raw observations, each ``[B, actions]``."""
        like = torch.ones(len(leaves(obs)[0]), self.task.actions, device=self.device)
        mu, pi = (Fixed(shares)(like, mask) for shares in numbers.policies(self.task.actions, self.device))
        if "behaviour" in self.followed:
            epsilon = numbers.behaviour_epsilon
            mu = (1 - epsilon) * self.followed["behaviour"](obs, mask) + epsilon * Fixed(like)(like, mask)
        if "target" in self.followed:
            return mu, self.followed["target"](obs, mask)
        return mu, mu if numbers.target_probs is None else pi

    def act(self, weights: Weights, inputs: Nest, obs: Nest, mask: Tensor | None) -> Tensor:
        """Prediction learns no policy, so the target policy acts."""
        pi = self.policies(self.options, obs, mask)[1]
        return sample(pi, torch.empty_like(pi).exponential_())


class TracePredictionOptions(PredictionOptions, TraceOptions):
    method: Literal["td_lambda"] = "td_lambda"


class State(NamedTuple):
    weights: Weights
    traces: TraceState
    obs: Nest
    """This field and those below are of the last time step."""
    ratio: Tensor
    carry: Tensor
    value: Tensor


class TracePrediction(Prediction):
    """TD(λ). Off-policy it is eq. 12.24's z ← ρ(γλz + g), with each ρ moved into δ and the next carry."""

    Options = TracePredictionOptions

    def __init__(self, options: TracePredictionOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.traces = Traces(self.network, options)

    def init(self) -> State:
        weights = self.initial_weights()
        return State(
            weights, self.traces.init(weights), self.blank_input(), self.zeros(), self.zeros(), self.zeros()
        )

    def step(self, state: State, numbers: TracePredictionOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_value, (action, ratio) = self.network(state.weights, now.obs)[:, 0], self.choose(numbers, now)
        value, grads = self.network.gradients(state.weights, state.obs)
        td_error = now.one_step(next_value, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, state.ratio * ~now.first)
        corrected = state.ratio * td_error
        if numbers.trace == "dutch":
            # The online forward view centres on the value that the state had when it was reached.
            corrected = corrected + (1 - state.ratio) * (state.value - value)
        weights, traces = self.traces.step(
            state.weights,
            state.traces,
            grads,
            numbers,
            td_error=corrected,
            done=now.ended,
            active=~now.first,
            carry=state.carry,
            value=value,
            next_value=next_value,
        )
        logged = metrics.errors(td_error, value, ~now.first)
        return State(weights, traces, now.obs, ratio, state.ratio, next_value), action, logged

    def gauges(self, state: State) -> dict[str, float]:
        return {"traces/trace_norm": self.traces.norm(state.traces)}
