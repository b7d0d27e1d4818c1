"""Prediction by the forward view: n-step TD and the λ-return algorithms."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchtrace import returns
from torchtrace._arrays import put, take
from torchtrace._nest import Nest
from torchtrace.agents.base import Now, Update
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.queue import Horizon, Queue
from torchtrace.agents.parts.traces import RuleChoice, Traces
from torchtrace.agents.prediction import Prediction, PredictionOptions
from torchtrace.errors import UsageError
from torchtrace.nets.network import Weights
from torchtrace.optim.functional import TraceState
from torchtrace.options import Fraction, without_effect
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task

# The longest episode for the online λ-return: this one already takes half a million updates.
_ONLINE_LIMIT = 1000
_READ_BY_GOALS = ("reward", "value", "ratio", "next_value", "terminated")


class ForwardOptions(Horizon, PredictionOptions, RuleChoice):
    @property
    def redoes_updates(self) -> bool:
        return False


class NStepOptions(ForwardOptions):
    method: Literal["n_step_return"] = "n_step_return"


class LambdaReturnOptions(ForwardOptions):
    method: Literal["lambda_return"] = "lambda_return"
    lam: Fraction = 0.8
    form: Literal["offline", "truncated", "online"] = "offline"

    @property
    def horizon(self) -> int | None:
        return self.n if self.form == "truncated" else None

    @property
    def redoes_updates(self) -> bool:
        """The online λ-return makes all its episode's updates again at every step."""
        return self.form == "online"

    @property
    def episode_limit(self) -> int | None:
        return min(self.max_episode_length, _ONLINE_LIMIT) if self.redoes_updates else super().episode_limit

    @property
    def work_in_a_step(self) -> int:
        return 20 if self.redoes_updates else 1

    def check(self) -> None:
        super().check()
        if self.redoes_updates and self.num_envs > 1:
            raise UsageError(
                "num_envs: the online λ-return rewinds the weights, so it follows one environment"
            )

    def unused(self, task: Task | None) -> dict[str, str]:
        return (
            super().unused(task)
            | without_effect(self.form != "truncated", f"form={self.form}", "n")
            | without_effect(self.horizon == 1, "n=1", "lam")
        )


class State(NamedTuple):
    weights: Weights
    rule: TraceState
    queue: Queue
    obs: Nest
    """The last time step's input, its value then, and its action's ratio."""
    value: Tensor
    ratio: Tensor
    planned: Tensor
    """With no horizon: for each environment, how many of its steps have their goals."""
    episode_start: tuple[Weights, TraceState] | None


class ForwardPrediction(Prediction):
    """Makes one update for each step, in order, with an empty trace.

    Each state is bootstrapped from the value that it had when it was reached. With a horizon, an update
    works out its own goal. Without, the windows vary in length, so ``plan`` works them all out eagerly.
    """

    def __init__(self, options: ForwardOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.rule = Traces(self.network, options, streams=1, trace="accumulating")
        self.episode_limit = options.episode_limit
        self.updates = [Update(lambda state, _: state.queue.is_due(), self.fit)]
        if options.horizon is None:
            self.updates = [Update(self.lacks_goals, self.plan, lambda _: True), *self.updates]

    def goals(self, window: dict[str, Tensor], numbers: Any) -> Tensor:
        """For each step of a window, its target and the weight of its update: ``[T, 2]``."""
        raise NotImplementedError

    def init(self) -> State:
        weights, number, obs = self.initial_weights(), self.zeros(), self.blank_input()
        rule = self.rule.init(weights)
        numbers = dict.fromkeys(("reward", "value", "ratio", "next_value"), number)
        step = {"obs": obs, "goal": self.zeros(2), "terminated": self.zeros(dtype=torch.bool), **numbers}
        start = (weights, rule) if self.options.redoes_updates else None
        queue = Queue.empty(step, self.options)
        return State(weights, rule, queue, obs, number, number, self.zeros(dtype=torch.int64), start)

    def step(self, state: State, numbers: ForwardOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        value, (action, ratio) = self.network(state.weights, now.obs)[:, 0], self.choose(numbers, now)
        reward = now.reward
        if numbers.centering:
            td_error = reward + numbers.gamma * value - state.value
            reward = reward - numbers.recenter(td_error, state.ratio * ~now.first)
        step = dict(obs=state.obs, value=state.value, ratio=state.ratio, reward=reward, next_value=value)
        queue = state.queue.pushed(
            step | {"terminated": now.terminated, "goal": self.zeros(2)}, now, numbers.horizon
        )
        if numbers.redoes_updates:
            queue = queue._replace(learned=torch.zeros_like(queue.learned), ready=queue.stored)
        planned = state.planned if numbers.horizon else state.planned * ~now.first
        return state._replace(queue=queue, obs=now.obs, value=value, ratio=ratio, planned=planned), action, {}

    def end_episodes(self, state: State) -> State:
        return state._replace(queue=state.queue._replace(ready=state.queue.stored))

    def lacks_goals(self, state: State, numbers: ForwardOptions) -> Tensor:
        env, queue = state.queue.next_env(), state.queue
        return (queue.ready > state.planned).gather(0, env)[0] & queue.is_due()

    def plan(self, state: State, numbers: ForwardOptions) -> tuple[State, Metrics]:
        queue, env = state.queue, state.queue.next_env()
        rows = queue.window_rows(None)
        goals = self.goals(take({key: queue.steps[key] for key in _READ_BY_GOALS}, rows), numbers)
        queue = queue._replace(steps=queue.steps | {"goal": put(queue.steps["goal"], rows, goals)})
        state = state._replace(queue=queue, planned=state.planned.index_put((env,), queue.ready[env]))
        if state.episode_start is None:
            return state, {}
        if len(rows) == 1:
            return state._replace(episode_start=(state.weights, state.rule)), {}
        return state._replace(weights=state.episode_start[0], rule=state.episode_start[1]), {}

    def fit(self, state: State, numbers: ForwardOptions) -> tuple[State, Metrics]:
        rows, steps = state.queue.window_rows(numbers.horizon or 1), state.queue.steps
        if numbers.horizon:
            window = take({key: steps[key] for key in _READ_BY_GOALS}, rows)
            target, weight = self.goals(window | {"truncated": rows == rows[-1]}, numbers)[0]
        else:
            target, weight = take(steps["goal"], rows)[0]
        value, grads = self.network.gradients(state.weights, take(steps["obs"], rows[:1]))
        weights, rule = self.rule.step(
            state.weights,
            state.rule,
            grads,
            numbers,
            td_error=weight * (target - value),
            done=True,
            active=True,
        )
        logged = metrics.errors(target - value, value)
        return state._replace(weights=weights, rule=rule, queue=state.queue.popped()), logged


class NStepTD(ForwardPrediction):
    """Eq. 7.2, weighted off-policy by the product of the window's ratios. ``n=inf`` is Monte Carlo."""

    Options = NStepOptions

    def goals(self, window: dict[str, Tensor], numbers: NStepOptions) -> Tensor:
        ends: dict[str, Any] = {"terminated": window["terminated"], "truncated": window.get("truncated")}
        target = returns.n_step_return(window["reward"], window["next_value"], gamma=numbers.gamma, **ends)
        weight = returns.importance_weights(window["ratio"], torch.ones_like(target), **ends)
        return torch.stack([target, weight], -1)


class LambdaReturn(ForwardPrediction):
    """The offline, truncated or online λ-return algorithm, with control variates off-policy (eq. 12.22)."""

    Options = LambdaReturnOptions

    def goals(self, window: dict[str, Tensor], numbers: LambdaReturnOptions) -> Tensor:
        ones = torch.ones_like(window["reward"])
        target = returns.vtrace(
            window["reward"],
            window["value"],
            window["next_value"],
            window["ratio"],
            ones,
            terminated=window["terminated"],
            truncated=window.get("truncated"),
            gamma=numbers.gamma,
            lam=numbers.lam,
            rho_max=None,
            c_max=None,
        )
        return torch.stack([target, ones], -1)
