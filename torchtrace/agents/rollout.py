"""Rollouts of parallel environments, fitted for a few epochs and dropped: PQN (Gallici et al., 2025)."""

import logging
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from torchtrace._arrays import put, take, zeros
from torchtrace._nest import Nest, map_leaves
from torchtrace.agents.base import Agent, Now, Update
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.control import Control
from torchtrace.agents.parts.descent import Descent, DescentOptions, DescentState
from torchtrace.agents.parts.windows import regression
from torchtrace.errors import UsageError
from torchtrace.nets.memory import Restarts
from torchtrace.nets.network import Weights
from torchtrace.options import Count, Fraction
from torchtrace.policies import select_action
from torchtrace.returns import Trajectory
from torchtrace.returns.recursion import scan
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task

log = logging.getLogger(__name__)

_MOST_STEPS_IN_A_ROLLOUT = 1 << 22


class RolloutOptions(Control, DescentOptions, Centering):
    rollout: Annotated[Count, Field(le=10_000)] = 32
    epochs: Annotated[Count, Field(le=100)] = 4
    batch_size: Count = 128
    lam: Fraction = 0.65

    @property
    def learns_from_sequences(self) -> bool:
        return True

    @property
    def items(self) -> tuple[int, int]:
        """How many there are to shuffle, and how many make a batch: steps, or with memory whole rollouts."""
        length = self.rollout if self.net.has_memory else 1
        count = self.rollout * self.num_envs // length
        return count, min(max(self.batch_size // length, 1), count)

    def check(self) -> None:
        super().check()
        if self.rollout * self.num_envs > _MOST_STEPS_IN_A_ROLLOUT:
            raise UsageError(f"rollout: rollout × num_envs may be at most {_MOST_STEPS_IN_A_ROLLOUT:,}")


class State(NamedTuple):
    weights: Weights
    optimizer: DescentState
    steps: dict[str, Nest]
    """Time step t of environment e is in row ``t · envs + e``, modulo a rollout and one more step."""
    time: Tensor
    start: Tensor
    """The time of the first step of the rollout that is being gathered."""
    plan: dict[str, Tensor]
    """For each step of the last rollout, ``[envs, rollout]``: its row, its target, and whether it is real."""
    order: Tensor
    """The items of each batch, for all epochs."""
    fitted: Tensor


class RolloutControl(Agent):
    """There is no replay and no target network: the targets come from the values with which it acted."""

    Options = RolloutOptions

    def __init__(self, options: RolloutOptions, task: Task, device: torch.device) -> None:
        super().__init__(options, task, device)
        self.network = self.add_network("network", task.actions)
        self.descent = Descent(self.network, options)
        self.updates = (
            Update(lambda state, numbers: state.time - state.start > numbers.rollout, self.plan),
            Update(lambda state, _: state.fitted < len(state.order), self.fit, lambda s: not s.optimizer),
        )

    def init(self) -> State:
        if self.options.steps < self.options.rollout * self.options.num_envs:
            log.warning("Nothing will be learned: steps is below rollout × num_envs.")
        options, flag, time = self.options, self.zeros(dtype=torch.bool), torch.tensor(0, device=self.device)
        step = dict(obs=self.blank_raw(), q=self.zeros(self.task.actions), action=self.blank_action())
        step |= dict(mu=self.zeros(), reward=self.zeros(), terminated=flag, truncated=flag, first=flag)
        step |= dict(mask=self.zeros(self.task.actions, dtype=torch.bool) if self.task.masked else None)
        step |= dict(memory=(self.blank_memory(options.num_envs) or {}).get("network"))
        rows = (options.rollout + 1) * options.num_envs
        steps = map_leaves(lambda leaf: zeros((rows, *leaf.shape[1:]), leaf.dtype, self.device), step)
        kinds = {"row": torch.int64, "target": None, "valid": torch.bool}
        plan = {name: self.zeros(options.rollout, dtype=dtype) for name, dtype in kinds.items()}
        count, size = options.items
        order = time.new_zeros(options.epochs * (count // size), size)
        return State(self.initial_weights(), {}, steps, time, time, plan, order, time + len(order))

    def step(self, state: State, numbers: RolloutOptions, now: Now) -> tuple[State, Tensor, Metrics]:
        q = self.network(state.weights, now.obs)
        action, mu = numbers.choose(q, now.mask)
        memory = now.obs.memory["network"] if self.network.has_memory else None
        step = now.raw._asdict() | dict(q=q, action=action, mu=mu, memory=memory)
        steps = put(state.steps, self._rows(state.time[None])[:, 0], step)
        return state._replace(steps=steps, time=state.time + 1), action, {}

    def plan(self, state: State, numbers: RolloutOptions) -> tuple[State, Metrics]:
        rows = self._rows(state.start + torch.arange(numbers.rollout + 1, device=self.device))
        after = take({key: state.steps[key] for key in state.steps.keys() - {"obs", "memory"}}, rows[:, 1:])
        path = Trajectory(
            reward=numbers.scaled(after["reward"]),
            terminated=after["terminated"],
            truncated=after["truncated"] | after["first"],
            next_pi=numbers.target_probabilities(after["q"], after["mask"]),
            **{f"next_{name}": after[name] for name in ("q", "action", "mu", "mask")},
        )
        backup, valid, ones = numbers.backup(path), ~after["first"], torch.ones_like(path.reward)
        value = select_action(*take((state.steps["q"], state.steps["action"]), rows[:, :-1]))
        rewards = numbers.recentered(path, backup, value, valid)
        target = rewards.returns(backup, gamma=numbers.gamma, lam=numbers.lam, n=None)
        length = scan(ones, numbers.lam * backup.carry, ones, stop=path.ended, n=None)
        count, size = numbers.items
        order = numbers.random.uniform(numbers.epochs, count).argsort(dim=1, stable=True)
        state = state._replace(
            start=state.start + numbers.rollout,
            plan={"row": rows[:, :-1], "target": target.masked_fill(~valid, 0), "valid": valid},
            order=order[:, : count - count % size].reshape(-1, size),
            fitted=torch.zeros_like(state.fitted),
        )
        return state, metrics.backups((length, valid), path, backup.carry)

    def fit(self, state: State, numbers: RolloutOptions) -> tuple[State, Metrics]:
        plan = state.plan if self.network.has_memory else map_leaves(Tensor.flatten, state.plan)
        batch = take(plan, take(state.order, state.fitted))
        steps = take({key: state.steps[key] for key in ("obs", "action", "first")}, batch["row"])
        sequences = {}
        if self.network.has_memory:
            sequences = dict(
                memory=take(state.steps["memory"], batch["row"][:, 0]), restarts=Restarts(steps["first"])
            )

        def loss(q: Tensor) -> Tensor:
            return regression(batch["target"] - select_action(q, steps["action"]), 1.0, batch["valid"])

        q, grads = self.network.loss_gradients(
            state.weights, numbers.preprocess(steps["obs"]), loss, **sequences
        )
        weights, optimizer = self.descent.step(state.weights, state.optimizer, grads, numbers)
        value = select_action(q, steps["action"])
        logged = metrics.errors(batch["target"] - value, value * numbers.reward_unit, batch["valid"])
        return state._replace(weights=weights, optimizer=optimizer, fitted=state.fitted + 1), logged

    def end_episodes(self, state: State) -> State:
        truncated: Any = put(state.steps["truncated"], self._rows(state.time[None] - 1)[:, 0], True)
        return state._replace(steps=state.steps | {"truncated": truncated})

    def _rows(self, times: Tensor) -> Tensor:
        """``[envs, times]``."""
        envs = self.options.num_envs
        return times % (self.options.rollout + 1) * envs + torch.arange(envs, device=self.device)[:, None]
