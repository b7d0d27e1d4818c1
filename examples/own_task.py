"""An environment and a network of your own, for train.py:

python train.py env=examples.own_task:Fetch-v0
python train.py env=examples.own_task:Fetch-v0 net._target_=examples.own_task.FetchNet +net.width=128
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

SIZE = 5
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Fetch(gym.Env):
    """Walk to the goal on a grid, for a reward of 1. The mask forbids walking into a wall."""

    observation_space = spaces.Dict(
        {
            "agent": spaces.Box(0, SIZE - 1, (2,), int),
            "goal": spaces.MultiDiscrete([SIZE, SIZE]),
            "action_mask": spaces.MultiBinary(4),
        }
    )
    action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        cells = self.np_random.choice(SIZE * SIZE, 2, replace=False)
        self.agent, self.goal = np.stack(np.divmod(cells, SIZE), -1)
        return self.observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        if not self.observe()["action_mask"][action]:
            raise ValueError("walked into a wall")
        self.agent = self.agent + MOVES[action]
        arrived = bool((self.agent == self.goal).all())
        return self.observe(), float(arrived), arrived, False, {}

    def observe(self) -> dict:
        ahead = self.agent + MOVES
        allowed = ((ahead >= 0) & (ahead < SIZE)).all(-1).astype(np.int8)
        return {"agent": self.agent.copy(), "goal": self.goal.copy(), "action_mask": allowed}


class FetchNet(nn.Module):
    """Gets a dict of batches: "agent" as standardised floats, and "goal" as indices."""

    def __init__(self, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.place = nn.Embedding(SIZE, 4)
        self.body = nn.Sequential(
            nn.Linear(10, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, outputs)
        )

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return self.body(torch.cat([obs["agent"], self.place(obs["goal"]).flatten(1)], -1))


gym.register("Fetch-v0", Fetch, max_episode_steps=20)
