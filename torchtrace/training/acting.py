"""A trained policy's decisions for a batch of evaluation episodes, as a program of the runtime."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves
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
    memory: Nest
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
        self._policy, self._twins, agent = policy, twins, policy.model.agent
        device = agent.device
        timestep = map_leaves(
            lambda array: torch.from_numpy(array).to(device), blank_timestep(policy.task, WIDTH)
        )
        total = torch.zeros(WIDTH, dtype=torch.float64 if twins else None, device=device)
        envs = twins.init([0] * WIDTH) if twins else None
        state = State(timestep, agent.blank_memory(WIDTH), agent.blank_action(WIDTH), envs, total, total != 0)
        self._machine = Machine(
            state,
            [self._step],
            (policy.model, twins),
            mode,
            eager=[lambda _: False],
            shelf=shelf.section("actor"),
        )
        self._made, self._count = 0, WIDTH

    def decide(self, timestep: TimeStep, rows: list[int], memory: Nest) -> tuple[Any, Nest]:
        """As ``TrainedPolicy.decide``, but it keeps the memory itself."""
        for held, array in zip(leaves(self._machine.state.timestep), leaves(timestep), strict=True):
            held[: len(array)] = torch.from_numpy(array)
        state = self._machine.state
        # The memory of an episode that is waiting must not move on.
        waiting = sorted(set(range(len(timestep.first))) - set(rows)) if state.memory else []
        kept = [leaf[waiting] for leaf in leaves(state.memory)] if waiting else []
        self._machine.calls[0]()
        for leaf, held in zip(leaves(self._machine.state.memory), kept, strict=False):
            leaf[waiting] = held
        return self._policy.task.env_actions(self._machine.state.action.numpy(force=True)[rows]), memory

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
        action, memory = self._policy.model.act(state.timestep, state.memory)
        if self._twins is None or state.envs is None:
            return state._replace(memory=memory, action=action), {}
        envs, timestep = self._twins.step(state.envs, action)
        total = torch.where(state.done, state.total, envs.total)
        return State(timestep, memory, action, envs, total, state.done | envs.ended), {}
