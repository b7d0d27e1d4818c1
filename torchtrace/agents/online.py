"""Online n-step control: each step is updated once, in order, n steps late or at its episode's end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtrace._arrays import put, take
from torchtrace._nest import Nest
from torchtrace.agents.base import Agent, Now, Update
from torchtrace.agents.parts.descent import Descent, DescentState
from torchtrace.agents.parts.queue import Queue
from torchtrace.agents.parts.windows import Fit, WindowOptions, window_gradients
from torchtrace.nets.memory import Recall
from torchtrace.nets.network import Weights
from torchtrace.returns import Trajectory
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class State(NamedTuple):
    weights: Weights
    optimizer: DescentState
    queue: Queue
    obs: Nest
    """The last raw observation, and its action."""
    action: Tensor


class OnlineControl(Agent):
    """There is no replay and no target network: a window is valued with the weights of its update."""

    Options = WindowOptions

    def __init__(self, options: WindowOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.descent = Descent(self.network, options)
        self.episode_limit, self.is_compilable = options.episode_limit, options.n is not None
        self.updates = (Update(lambda state, _: state.queue.is_due(), self.fit, self.fits_eagerly),)

    def init(self) -> State:
        obs = self.blank_raw()
        if memory := self.blank_memory(self.options.num_envs):
            obs = Recall(obs, memory)
        action, flag = self.zeros(dtype=torch.int64), self.zeros(dtype=torch.bool)
        mask = self.zeros(self.task.actions, dtype=torch.bool) if self.task.masked else None
        ahead = dict(next_obs=obs, next_action=action, next_mu=self.zeros(), next_mask=mask)
        step = dict(obs=obs, action=action, reward=self.zeros(), terminated=flag, truncated=flag, **ahead)
        return State(self.initial_weights(), {}, Queue.empty(step, self.options), obs, action)

    def step(self, state: State, numbers: WindowOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        action, mu = numbers.choose(self.network(state.weights, now.obs), now.mask)
        obs = now.obs._replace(obs=now.raw.obs) if isinstance(now.obs, Recall) else now.raw.obs
        step: dict[str, Any] = dict(obs=state.obs, action=state.action, reward=now.raw.reward)
        step |= dict(terminated=now.terminated, truncated=now.truncated)
        step |= dict(next_obs=obs, next_action=action, next_mu=mu, next_mask=now.mask)
        queue = state.queue.pushed(step, now, numbers.n)
        return state._replace(queue=queue, obs=obs, action=action), action, {}

    def fits_eagerly(self, state: State) -> bool:
        return not (state.optimizer and self.is_compilable)

    def end_episodes(self, state: State) -> State:
        queue = state.queue
        steps = queue.steps | {"truncated": put(queue.steps["truncated"], queue.last_rows(), True)}
        return state._replace(queue=queue._replace(steps=steps, ready=queue.stored))

    def fit(self, state: State, numbers: WindowOptions) -> tuple[State, Metrics]:
        rows = state.queue.window_rows(numbers.n)
        first, window = take(state.queue.steps, rows[:1]), take(state.queue.steps, rows[None])
        next_inputs = numbers.preprocess(take(state.queue.steps["next_obs"], rows))
        next_q = self.network(state.weights, next_inputs)[None]
        path = Trajectory(
            reward=numbers.scaled(window["reward"]),
            next_q=next_q,
            next_pi=numbers.target_probabilities(next_q, window["next_mask"]),
            terminated=window["terminated"],
            truncated=window["truncated"],
            next_action=window["next_action"],
            next_mu=window["next_mu"],
            next_mask=window["next_mask"],
        )
        inputs = numbers.preprocess(first["obs"])
        fit = Fit(numbers, first["action"][:, None])
        grads, _, logged = window_gradients(self.network, state.weights, inputs, path, fit)
        weights, optimizer = self.descent.step(state.weights, state.optimizer, grads, numbers)
        return state._replace(weights=weights, optimizer=optimizer, queue=state.queue.popped()), logged
