"""Steps that are waiting for enough of the future to make their targets."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from torchtrace._arrays import put, take, zeros
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.agents.base import AgentOptions, Now
from torchtrace.options import OR_INFINITE, Count, without_effect
from torchtrace.spaces import Task


class Horizon(AgentOptions):
    n: Annotated[Annotated[Count, Field(le=10_000)] | None, OR_INFINITE] = 4
    max_episode_length: Count = 10_000

    @property
    def horizon(self) -> int | None:
        """How many steps a target waits for; None for the episode's end."""
        return self.n

    @property
    def episode_limit(self) -> int | None:
        return None if self.horizon else self.max_episode_length

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | without_effect(self.horizon, f"n={self.n}", "max_episode_length")


class Queue(NamedTuple):
    """Each environment's latest steps. The counts start from 0 with its episode.

    A step is ready once n steps are queued from it on, or its episode has ended. All that are ready are
    learned from before the next time step, so a queue never holds two episodes.
    """

    steps: Nest
    """Step t of environment e is in row ``t · envs + e``, modulo the number of rows."""
    learned: Tensor
    ready: Tensor
    stored: Tensor

    @classmethod
    def empty(cls, example: Nest, options: Horizon) -> "Queue":
        """``example`` is a step of every environment."""
        length = options.horizon or options.max_episode_length + 1

        def rows(leaf: Tensor) -> Tensor:
            return zeros((length * len(leaf), *leaf.shape[1:]), leaf.dtype, leaf.device)

        counts = torch.zeros(3, options.num_envs, dtype=torch.int64, device=leaves(example)[0].device)
        return cls(map_leaves(rows, example), *counts)

    def pushed(self, step: Nest, now: Now, n: int | None) -> "Queue":
        """With the step that led to ``now``."""
        goes_on, envs = ~now.first, torch.arange(len(now.first), device=now.first.device)
        rows, stored = self._rows(self.stored * goes_on, envs), (self.stored + 1) * goes_on
        steps = put(self.steps, rows, step)
        waiting = 0 if n is None else (stored - (n - 1)).clamp(min=0)
        return Queue(steps, self.learned * goes_on, torch.where(now.ended, stored, waiting), stored)

    def is_due(self) -> Tensor:
        return (self.ready > self.learned).any()

    def next_env(self) -> Tensor:
        """The first environment with a step that is ready, ``[1]``."""
        if len(self.ready) == 1:
            return torch.zeros_like(self.ready)
        return (self.ready > self.learned).long().argmax(0, keepdim=True)

    def window_rows(self, n: int | None) -> Tensor:
        """The rows from that step on. Past the last step, it repeats. With ``n`` None, a value is read."""
        env = self.next_env()
        start, end = take(self.learned, env), take(self.stored, env)
        times = start + torch.arange(n or int(end - start), device=env.device)
        return self._rows(torch.minimum(times, end - 1), env)

    def last_rows(self) -> Tensor:
        return self._rows(self.stored - 1, torch.arange(len(self.stored), device=self.stored.device))

    def popped(self) -> "Queue":
        envs = torch.arange(len(self.ready), device=self.ready.device)
        return self._replace(learned=self.learned + (envs == self.next_env()))

    def trimmed(self) -> "Queue":
        rows = (int(self.stored.max()) + 1) * len(self.stored)
        return self._replace(steps=map_leaves(lambda held: held[:rows], self.steps))

    def _rows(self, times: Tensor, envs: Tensor) -> Tensor:
        return (times * len(self.stored) + envs) % len(leaves(self.steps)[0])
