"""Two tasks from Sutton & Barto that never end."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace.draws import Random
from torchtrace.envs.tensor import TensorEnv

SERVERS, PAYMENTS, FREEING = 10, (1, 2, 4, 8), 0.06


class Baird(TensorEnv):
    """Baird's counterexample (section 11.2). The observation is a state's eight features; rewards are 0.

    Action 0, the dashed one, goes to any of the first six states, and action 1 to the seventh.
    """

    metadata = {"render_modes": [], "continuing": True}  # noqa: RUF012

    def __init__(self) -> None:
        self.features = torch.cat([2 * torch.eye(7), torch.ones(7, 1)], 1)
        self.features[6, 6:] = torch.tensor([1, 2])
        self.observation_space = gym.spaces.Box(0, 2, (8,))
        self.action_space = gym.spaces.Discrete(2)

    def initial_state(self, random: Random) -> Tensor:
        return random.integers(7)

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, float, bool]:
        return torch.where(action == 1, 6, random.integers(6)), 0.0, False

    def observe(self, state: Tensor) -> Tensor:
        return self.features[state]

    def true_values(self, policy: NDArray[Any], gamma: float) -> tuple[NDArray[Any], NDArray[Any]]:
        return self.features.numpy(), np.zeros(7)


class AccessControl(TensorEnv):
    """Access-control queuing (Example 10.2). Action 1 accepts the customer, if a server is free.

    The observation is 4 · free servers + the customer's class. ``shift`` is added to every reward.
    """

    metadata = {"render_modes": [], "continuing": True}  # noqa: RUF012

    def __init__(self, shift: float = 0.0) -> None:
        self.shift, self.payments = torch.tensor(float(shift)), torch.tensor(PAYMENTS)
        self.observation_space = gym.spaces.Discrete((SERVERS + 1) * len(PAYMENTS))
        self.action_space = gym.spaces.Discrete(2)

    def initial_state(self, random: Random) -> tuple[Tensor, Tensor]:
        return torch.full((), SERVERS), random.integers(len(PAYMENTS))

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Any, Tensor, bool]:
        free, customer = state
        accepted = action * (free > 0)
        is_busy = torch.arange(SERVERS) >= free - accepted
        free = free - accepted + (is_busy & (random.uniform(SERVERS) < FREEING)).sum()
        return (free, random.integers(len(PAYMENTS))), accepted * self.payments[customer] + self.shift, False

    def observe(self, state: Any) -> Tensor:
        return len(PAYMENTS) * state[0] + state[1]
