"""The forward view from replay: n-step targets for stored steps, under today's network and policy."""

import copy
import logging
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from torchtrace._arrays import find_device, numbered
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.agents.base import Agent, Now, Update
from torchtrace.agents.parts.descent import Descent, DescentState
from torchtrace.agents.parts.sequences import sequence_gradients
from torchtrace.agents.parts.windows import Fit, WindowOptions, window_gradients
from torchtrace.errors import UsageError
from torchtrace.nets.network import Network, Weights
from torchtrace.options import INCIDENTAL, NUMBER, Count, Fraction, Schedule, Whole, without_effect
from torchtrace.replay import Batch
from torchtrace.replay.batch import History
from torchtrace.replay.priorities import Priorities
from torchtrace.replay.ring import Ring, Storage
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task

log = logging.getLogger(__name__)

# A step with no error today may have one tomorrow, so it keeps some chance of being drawn.
_PRIORITY_FLOOR = 1e-3
_MOST_STATES_IN_A_BATCH = 1 << 20
# With several environments, a compiled step spells out each hop of a window.
_MOST_HOPS = 256


class ReplayOptions(WindowOptions):
    batch_size: Count = 64
    update_every: Annotated[Count, NUMBER] = 2
    learning_starts: Annotated[Whole, NUMBER] = 1000
    buffer_size: Count = 100_000
    buffer_device: Annotated[str, INCIDENTAL] = "cpu"
    target_every: Annotated[Count, NUMBER] = 25
    target_tau: Annotated[Fraction, Field(gt=0)] = 1.0
    sequence: Annotated[Count, Field(le=1000)] = 8
    burn_in: Annotated[Whole, Field(le=1000)] = 4
    double_q: bool = False
    prioritized: bool = False
    priority_exponent: Fraction = 0.6
    weight_exponent: Fraction = 0.4

    def schedules(self) -> dict[str, Schedule]:
        correction = {"weight_exponent": Schedule(self.weight_exponent, 1.0)}
        return super().schedules() | (correction if self.prioritized else {})

    def unused(self, task: Task | None) -> dict[str, str]:
        exponents = ("priority_exponent", "weight_exponent")
        return (
            super().unused(task)
            | without_effect(not self.prioritized, "prioritized=false", *exponents)
            | without_effect(not self.net.has_memory, "a network without memory", "sequence", "burn_in")
        )

    @property
    def reads_only_the_last_state(self) -> bool:
        """With c = 1 and b = q, a window's target is its rewards and one bootstrap."""
        is_uncorrected = self.method in ("peng", "sarsa", "expected_sarsa") and not self.importance_sampling
        return (
            is_uncorrected and self.lam == 1 and self.n != 1 and not (self.centering or self.net.has_memory)
        )

    @property
    def learns_from_sequences(self) -> bool:
        return True

    @property
    def window(self) -> int | None:
        """How many steps are gathered from each start."""
        return self.sequence if self.net.has_memory else self.n

    def check(self) -> None:
        super().check()
        if self.net.has_memory and (self.n or 0) > self.sequence:
            raise UsageError(f"n: a target ends with its sequence, so raise sequence={self.sequence} too")
        if self.batch_size * (self.window or 1) > _MOST_STATES_IN_A_BATCH:
            raise UsageError(f"batch_size: batch_size × n may be at most {_MOST_STATES_IN_A_BATCH:,}")


class State(NamedTuple):
    weights: Weights
    target: Weights
    optimizer: DescentState
    ring: Ring
    priorities: Priorities | None
    memory: Nest
    """The network's, from before the last observation."""
    action: Tensor
    """The last action, and its probability."""
    mu: Tensor
    updated_at: Tensor
    """The step that the last update was for."""
    refreshed_at: Tensor
    """The step up to which the target network has followed."""


class ReplayControl(Agent):
    """``step`` acts and stores. ``fit`` draws windows, and makes one gradient step towards their targets."""

    Options = ReplayOptions

    def __init__(self, options: ReplayOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.target = Network("network", copy.deepcopy(self.network.module))
        self.descent = Descent(self.network, options)
        example = map_leaves(lambda field: field.low, task.observation)
        self.storage = Storage(example, options.buffer_size, options.num_envs, task.frame_stack)
        self.episode_limit = None if self.network.has_memory else options.episode_limit
        self.last_only = options.reads_only_the_last_state
        self.window = window = options.window
        self.is_compilable = window is not None and (options.num_envs == 1 or window <= _MOST_HOPS)
        self.updates = (
            Update(lambda state, _: self.storage.is_crowded(state.ring), self.make_room, lambda _: True),
            Update(self.is_fit_due, self.fit, lambda state: not (state.optimizer and self.is_compilable)),
        )

    def init(self) -> State:
        options, weights, real = self.options, self.initial_weights(), torch.zeros(()).numpy()
        if options.steps < options.learning_starts:
            log.warning(
                "Nothing will be learned: steps is below learning_starts=%d.", options.learning_starts
            )
        record = {"action": np.int64(0), "reward": real, "terminated": np.False_, "mu": real}
        record |= {"next_mask": np.zeros(self.task.actions, bool)} if self.task.masked else {}
        memory = (self.blank_memory(options.num_envs) or {}).get("network")
        if memory is not None:
            record["extras"] = map_leaves(
                lambda leaf: torch.zeros_like(leaf[0], device="cpu").numpy(), memory
            )
        ring = self.storage.init(record, self.device, find_device("buffer_device", options.buffer_device))
        priorities = (
            Priorities.empty(options.buffer_size, real.dtype, self.device) if options.prioritized else None
        )
        action = self.zeros(dtype=torch.int64)
        return State(
            weights, weights, {}, ring, priorities, memory, action, self.zeros(), ring.added, ring.added
        )

    def step(self, state: State, numbers: ReplayOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        envs = torch.arange(numbers.num_envs, device=self.device)
        obs = leaves(now.raw.obs)
        active = ~now.first
        record = dict(action=state.action, mu=state.mu, reward=now.raw.reward, terminated=now.terminated)
        ring = self.storage.append(
            state.ring, envs, obs, record | {"next_mask": now.mask, "extras": state.memory}, active
        )
        ring, priorities = self.storage.begin(ring, envs, obs, now.first), state.priorities
        if priorities is not None:
            size = numbers.buffer_size
            nodes = torch.where(active, numbered(state.ring.added, active, envs)[0] % size, size)
            priorities = priorities.with_masses(nodes, priorities.highest * active)
        action, mu = numbers.choose(self.network(state.weights, now.obs), now.mask)
        memory = now.obs.memory["network"] if self.network.has_memory else None
        state = state._replace(ring=ring, priorities=priorities, memory=memory, action=action, mu=mu)
        return state, action, {}

    def is_fit_due(self, state: State, numbers: ReplayOptions) -> Tensor:
        return _next_update(state, numbers) <= state.ring.added

    def fit(self, state: State, numbers: ReplayOptions) -> tuple[State, Metrics]:
        step = _next_update(state, numbers)
        target, batch = self._refreshed(state, numbers, step - 1), self._sample(state, numbers)
        if self.network.has_memory:
            pairs = (self.network, self.target), (state.weights, target)
            fitted = sequence_gradients(*pairs, numbers, batch, double_q=numbers.double_q)
        else:
            fitted = self._window_gradients(state.weights, target, numbers, batch)
        grads, td_error, logged = fitted
        weights, optimizer = self.descent.step(state.weights, state.optimizer, grads, numbers)
        if state.priorities is not None:
            # A run that diverges is stopped by its weights, and must not break the tree first.
            sizes = td_error.nan_to_num().abs().clamp(max=1e20) + _PRIORITY_FLOOR
            nodes, masses = batch.indices % numbers.buffer_size, sizes**numbers.priority_exponent
            state = state._replace(priorities=state.priorities.with_masses(nodes, masses))
        state = state._replace(weights=weights, target=target, optimizer=optimizer)
        return state._replace(updated_at=step, refreshed_at=step - 1), logged

    def make_room(self, state: State, numbers: ReplayOptions) -> tuple[State, Metrics]:
        return state._replace(ring=self.storage.grown(state.ring)), {}

    def _window_gradients(
        self, weights: Weights, target: Weights, numbers: ReplayOptions, batch: Batch
    ) -> tuple[Weights, Tensor, Metrics]:
        def values(network: Network, weights: Weights, obs: Any) -> Tensor:
            if not self.last_only:
                return network(weights, numbers.preprocess(obs))
            last = map_leaves(lambda leaf: leaf[:, 0], batch.next_obs)
            q = network(weights, numbers.preprocess(last))
            return q[:, None].expand(-1, batch.reward.shape[1], -1).flatten(0, 1)

        online = partial(values, self.network, weights) if numbers.double_q else None
        path = batch.trajectory(
            partial(values, self.target, target), numbers.target_probabilities, online_net=online
        )
        fit = Fit(numbers, batch.action[:, None], batch.weights[:, None], last_only=self.last_only)
        return window_gradients(self.network, weights, numbers.preprocess(batch.obs), path, fit)

    def _sample(self, state: State, numbers: ReplayOptions) -> Batch:
        size, count = state.ring.added.clamp(max=numbers.buffer_size), numbers.batch_size
        oldest = state.ring.added - size
        if state.priorities is None:
            starts = oldest + numbers.random.integers(size, count)
            weights = torch.ones(count, device=self.device)
        else:
            draws = numbers.random.uniform(state.priorities.depth, count, 1)
            exponent = numbers.current["weight_exponent"]
            starts, weights = state.priorities.sample(draws, oldest, numbers.buffer_size, exponent)
        fields = self.storage.windows(state.ring, starts, self.window, last_only=self.last_only)
        if self.last_only:  # it stands in for the others, whose values cancel
            fields["next_obs"] = map_leaves(
                lambda leaf: leaf.expand(*fields["reward"].shape, *leaf.shape[2:]), fields["next_obs"]
            )
        if self.network.has_memory and numbers.burn_in:
            fields["history"] = History(**self.storage.history(state.ring, starts, numbers.burn_in))
        batch = Batch(**fields, weights=weights, gamma=numbers.gamma)
        return batch._replace(reward=numbers.scaled(batch.reward)).to(self.device)

    def _refreshed(self, state: State, numbers: ReplayOptions, step: Tensor) -> Weights:
        """The weights change only in ``fit``, so the refreshes since the last one can be made together."""
        count = step // numbers.target_every - state.refreshed_at // numbers.target_every
        share = 1 - torch.as_tensor(1 - numbers.target_tau) ** count
        return {
            key: held.lerp(state.weights[key], share.to(held.dtype))
            if key in self.network.trainable
            else torch.where(count > 0, state.weights[key], held)
            for key, held in state.target.items()
        }


def _next_update(state: State, numbers: ReplayOptions) -> Tensor:
    last = state.updated_at.clamp(min=numbers.learning_starts - 1)
    return (last // numbers.update_every + 1) * numbers.update_every
