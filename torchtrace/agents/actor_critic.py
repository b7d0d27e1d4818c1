"""Streaming actor-critic with eligibility traces (Sutton & Barto, section 13.5)."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from torchtrace._nest import Nest
from torchtrace.agents.base import Agent, Now
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.distributions import Categorical, Gaussian
from torchtrace.agents.parts.traces import TraceOptions, Traces
from torchtrace.nets.bodies import GaussianHead
from torchtrace.nets.memory import WithHead, has_memory
from torchtrace.nets.network import Weights
from torchtrace.optim.functional import TraceState
from torchtrace.options import Positive, Real, Schedule, with_defaults
from torchtrace.policies import Softmax
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class ActorCriticOptions(TraceOptions, Centering):
    method: Literal["actor_critic"] = "actor_critic"
    actor_lr: Positive | None = None
    actor_optimizer: dict[str, Any] = {}  # noqa: RUF012
    entropy: Annotated[Real, Field(ge=0)] = 0.01

    @model_validator(mode="before")
    @classmethod
    def _take_the_actors_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        optimizer, given = values.get("optimizer", {}), values.get("actor_optimizer", {})
        if not isinstance(optimizer, dict) or not isinstance(given, dict):
            return values
        kind = cls.find_optimizer(str(optimizer.get("name", cls.default_optimizer)))
        own = dict(kind.actor_options)
        lr, kwargs = own.pop("lr", None), with_defaults(kind, own | given, skip=())
        if "lr" in given:
            raise ValueError("set actor_lr= instead of actor_optimizer.lr")
        return {"actor_lr": lr} | values | {"actor_optimizer": {key: kwargs[key] for key in own | given}}

    def schedules(self) -> dict[str, Schedule]:
        lr = self.lr if self.actor_lr is None else self.actor_lr
        return super().schedules() | {"actor_learning_rate": Schedule(lr, lr * self.lr_final, rewinds=True)}

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | self._not_taken("actor_optimizer", self.actor_optimizer)


class State(NamedTuple):
    weights: Weights
    actor_traces: TraceState
    critic_traces: TraceState
    obs: Nest
    """This field and those below are of the last time step."""
    action: Tensor
    mask: Tensor | None


class ActorCritic(Agent):
    """The actor's trace follows ∇[log π + ``entropy`` · sign(δ) · H], and the critic's ∇v."""

    Options = ActorCriticOptions
    takes_box_actions = True

    def __init__(self, options: ActorCriticOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.policy = Categorical if task.action.categorical else Gaussian
        if task.action.categorical:
            actor = options.net.build(task, task.actions)
        else:
            # A continuous action takes a mean and a deviation for each entry.
            actor = options.net.build(task, 2 * task.actions)
            head = GaussianHead(bounded=task.action.is_bounded)
            actor = (WithHead if has_memory(actor) else nn.Sequential)(actor, head)
        self.network, self.critic = self.add_network("network", actor), self.add_network("critic", 1)
        # A Dutch trace corrects for a changing prediction, and an actor makes none.
        self.actor_traces = Traces(
            self.network, options, **{"trace": "accumulating"} | options.actor_optimizer
        )
        self.critic_traces = Traces(self.critic, options)

    def init(self) -> State:
        weights, task, action = self.initial_weights(), self.task, self.blank_action()
        mask = ~self.zeros(task.actions, dtype=torch.bool) if task.masked else None
        traces = self.actor_traces.init(weights), self.critic_traces.init(weights)
        return State(weights, *traces, self.blank_input(), action, mask)

    def step(self, state: State, numbers: ActorCriticOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        next_value, active = self.critic(state.weights, now.obs)[:, 0], ~now.first
        value, critic_grads = self.critic.gradients(state.weights, state.obs)
        td_error = now.one_step(next_value, numbers.gamma) - value
        td_error = td_error - numbers.recenter(td_error, active)
        bonus = numbers.entropy * td_error.sign()
        _, actor_grads = self.network.gradients(
            state.weights, state.obs, self._objective, bonus, state.action, state.mask
        )

        shared: dict[str, Any] = {"td_error": td_error, "done": now.ended, "active": active}
        weights, critic_traces = self.critic_traces.step(
            state.weights,
            state.critic_traces,
            critic_grads,
            numbers,
            value=value,
            next_value=next_value,
            **shared,
        )
        own = numbers.actor_optimizer | {"lr": numbers.current["actor_learning_rate"]}
        weights, actor_traces = self.actor_traces.step(
            weights, state.actor_traces, actor_grads, numbers, **shared, **own
        )

        # Acting after the update keeps each action on-policy for the gradient that it will get.
        policy = self.policy(self.network(weights, now.obs), now.mask)
        action = policy.sample(numbers.random)
        logged = metrics.errors(td_error, value * numbers.reward_unit, active)
        logged["losses/entropy"] = (policy.entropy(), ~now.ended)
        return State(weights, actor_traces, critic_traces, now.obs, action, now.mask), action, logged

    def values(self, weights: Weights, inputs: Nest) -> Tensor:
        return self.critic(weights, inputs)

    def probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return Softmax()(outputs, mask)

    def best_action(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if self.task.action.categorical:
            return super().best_action(outputs, mask)
        return outputs[:, : self.task.actions]

    def gauges(self, state: State) -> dict[str, float]:
        return {"traces/trace_norm": self.critic_traces.norm(state.critic_traces)}

    def _objective(self, outputs: Tensor, bonus: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        policy = self.policy(outputs, mask)
        return policy.log_probability(action) + bonus * policy.entropy()
