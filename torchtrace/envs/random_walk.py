"""The random walk of Sutton & Barto, Example 7.1."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._checks import as_count
from torchtrace.draws import Random
from torchtrace.envs.tensor import TensorEnv


class RandomWalk(TensorEnv):
    """A row of ``states`` states, numbered from 1, between two terminal ones. Episodes start in the middle.

    Action 0 moves left and action 1 right, so a uniform policy makes the book's walk. Leaving on
    the left pays −1, and on the right +1.
    """

    def __init__(self, states: int = 19) -> None:
        self.states = as_count("states", states)
        self.observation_space = gym.spaces.Discrete(self.states + 2)
        self.action_space = gym.spaces.Discrete(2)

    def initial_state(self, random: Random) -> Tensor:
        return torch.full((), (self.states + 1) // 2)

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Tensor, Tensor]:
        move = 2 * action - 1
        state = state + move
        is_out = state % (self.states + 1) == 0
        return state, move * is_out, is_out

    def true_values(self, policy: NDArray[Any], gamma: float) -> tuple[NDArray[Any], NDArray[Any]]:
        """The non-terminal observations, and their values under probabilities ``[2]`` or ``[states, 2]``."""
        left, right = np.broadcast_to(policy, (self.states, 2)).T
        moves = np.diag(left[1:], -1) + np.diag(right[:-1], 1)
        rewards = np.zeros(self.states)
        rewards[0] -= left[0]
        rewards[-1] += right[-1]
        return np.arange(1, self.states + 1), np.linalg.solve(np.eye(self.states) - gamma * moves, rewards)
