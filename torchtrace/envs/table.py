"""The twin of any environment that publishes its transitions, as Gymnasium's toy-text tasks do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace.draws import Random
from torchtrace.envs.tensor import TensorEnv


class Table(TensorEnv):
    """``env.P[state][action]`` lists ``(probability, next state, reward, terminated)``.

    Episodes start as ``env.initial_state_distrib`` says. ``env.action_mask(state)`` is used if it exists.
    """

    def __init__(self, env: Any) -> None:
        states, self.actions = int(env.observation_space.n), int(env.action_space.n)
        entries = [env.P[state][action] for state in range(states) for action in range(self.actions)]
        self.width = max(map(len, entries))
        padded = [[*outcomes, *[(0, 0, 0, 0)] * (self.width - len(outcomes))] for outcomes in entries]
        table = torch.from_numpy(np.array(padded, np.float64))
        self.bounds = _bounds(table[..., 0])
        self.start_bounds = _bounds(torch.tensor(env.initial_state_distrib))
        arrivals, self.rewards, ends = (table[..., column].flatten().clone() for column in (1, 2, 3))
        self.arrivals, self.ends = arrivals.long(), ends.bool()
        masks = list(map(env.action_mask, range(states))) if hasattr(env, "action_mask") else None
        self.masks = masks and torch.from_numpy(np.array(masks, bool))

    def initial_state(self, random: Random) -> Tensor:
        return (self.start_bounds <= random.uniform()).sum()

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Tensor, Tensor]:
        outcome = entry = state * self.actions + action
        if self.width > 1:
            outcome = entry * self.width + (self.bounds[entry] <= random.uniform()).sum()
        return self.arrivals[outcome], self.rewards[outcome], self.ends[outcome]

    def allowed_actions(self, state: Tensor) -> Tensor | None:
        return None if self.masks is None else self.masks[state]


def _bounds(probabilities: Tensor) -> Tensor:
    """The last is exactly 1, so that no draw falls past it."""
    sums = probabilities.double().cumsum(-1)
    return sums / sums[..., -1:]
