"""Learning the state values of a fixed policy: what both views share, and the backward view."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.agents.base import Agent, AgentOptions, Now
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.traces import TraceOptions, Traces
from torchtrace.errors import UsageError
from torchtrace.nets.network import Weights
from torchtrace.optim.functional import TraceState
from torchtrace.options import Fraction
from torchtrace.policies import Fixed, sample, select_action
from torchtrace.returns.recursion import Rewards
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class PredictionOptions(AgentOptions):
    behaviour_probs: list[Fraction] | None = None
    target_probs: list[Fraction] | None = None

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | {"normalize.rewards": f"algo={self.algo}"}

    @property
    def scales_rewards(self) -> bool:
        return False

    def policies(self, actions: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The behaviour policy's probabilities, and the target policy's."""
        uniform = torch.full((actions,), 1 / actions, device=device)
        behaviour = (
            uniform if self.behaviour_probs is None else torch.as_tensor(self.behaviour_probs, device=device)
        )
        return behaviour, behaviour if self.target_probs is None else torch.as_tensor(
            self.target_probs, device=device
        )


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
        if target[behaviour == 0].any():
            raise UsageError("behaviour_probs: must cover target_probs, but never takes one of its actions")
        self.target_policy = target / target.sum()
        self.network = self.add_network("network", 1)

    def choose(self, numbers: PredictionOptions, now: Now) -> tuple[Tensor, Tensor]:
        """The next action, and its ratio π/μ."""
        noise = numbers.random.exponential(numbers.num_envs, self.task.actions)
        mu, pi = (
            Fixed(shares)(noise, now.mask) for shares in numbers.policies(self.task.actions, self.device)
        )
        action = sample(mu, noise)
        return action, (select_action(pi, action) / select_action(mu, action)).masked_fill(now.ended, 1)

    def best_action(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Prediction learns no policy, so the target policy acts."""
        noise = torch.empty(len(outputs), self.task.actions).exponential_()
        return sample(Fixed(self.target_policy)(noise, mask if mask is None else mask.cpu()), noise)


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
        td_error = (
            Rewards(reward=now.reward, terminated=now.terminated).one_step(next_value, numbers.gamma) - value
        )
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
