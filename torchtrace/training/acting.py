"""A trained policy's decisions for a batch of evaluation episodes, as a program of the runtime."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtrace._nest import leaves, map_leaves
from torchtrace.envs.intake import blank_timestep
from torchtrace.envs.tensor_group import EnvState, TensorGroup
from torchtrace.runtime import Machine, Metrics, Mode, Shelf
from torchtrace.spaces import TimeStep
from torchtrace.training.policy import TrainedPolicy

WIDTH = 20
"""Enough episodes at once to share the cost of a forward pass, without keeping many heavy simulators open."""
_CALLS_BETWEEN_LOOKS = 50


class State(NamedTuple):
    timestep: TimeStep
    action: Tensor
    envs: EnvState | None
    total: Tensor
    """Of each tensor environment's first episode."""
    done: Tensor


class Actor:
    """Its step acts on the time step in its state, and then moves the tensor environments, if it has any.

    One program thus serves Gymnasium's environments too, whose time step is written over the twins'.
    """

    def __init__(self, policy: TrainedPolicy, twins: TensorGroup | None, mode: Mode, shelf: Shelf) -> None:
        self._policy, self._twins, device = policy, twins, policy.model.agent.device
        timestep = map_leaves(
            lambda array: torch.from_numpy(array).to(device), blank_timestep(policy.task, WIDTH)
        )
        total = torch.zeros(WIDTH, dtype=torch.float64 if twins else None, device=device)
        envs = twins and twins.init([0] * WIDTH)
        state = State(timestep, policy.model.agent.blank_action(WIDTH), envs, total, total != 0)
        self._machine = Machine(
            state,
            [self._step],
            (policy.model, twins),
            mode,
            eager=[lambda _: False],
            shelf=shelf.section("actor"),
        )
        self._made, self._count = 0, WIDTH

    def decide(self, timestep: TimeStep, rows: list[int]) -> Any:
        """As ``TrainedPolicy.decide``."""
        for held, array in zip(leaves(self._machine.state.timestep), leaves(timestep), strict=True):
            held[: len(array)] = torch.from_numpy(array)
        self._machine.calls[0]()
        return self._policy.task.env_actions(self._machine.state.action.numpy(force=True)[rows])

    def begin(self, seeds: list[int]) -> None:
        """Start an episode of the tensor environment from each seed."""
        state, self._count, self._made = self._machine.state, len(seeds), -1
        state.envs.random[: len(seeds)] = torch.tensor(seeds)
        state.envs.ended.fill_(True)
        state.done.copy_(torch.arange(WIDTH) >= len(seeds))

    def play_on(self, rows: Sequence[int], until: int, signals: Sequence[int]) -> list[int]:
        """Play until these rows' episodes have ended, or are so long. Returns all that are still going."""
        while True:
            going = [row for row, done in enumerate(self._machine.state.done.tolist()) if not done]
            if signals or self._made >= until or set(going).isdisjoint(rows):
                return going
            calls = min(until - self._made, _CALLS_BETWEEN_LOOKS)
            for _ in range(calls):
                self._machine.calls[0]()
            self._made += calls

    def results(self) -> list[tuple[float, bool]]:
        state = self._machine.state
        return list(zip(state.total.tolist(), (~state.done).tolist(), strict=True))[: self._count]

    @torch.no_grad()
    def _step(self, state: State) -> tuple[State, Metrics]:
        model, now = self._policy.model, state.timestep
        action = model.agent.best_action(model(now.obs), now.mask)
        if self._twins is None or state.envs is None:
            return state._replace(action=action), {}
        envs, timestep = self._twins.step(state.envs, action)
        total = torch.where(state.done, state.total, envs.total)
        return State(timestep, action, envs, total, state.done | envs.ended), {}
