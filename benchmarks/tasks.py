"""Tasks for checking that the defaults depend neither on the rewards' size nor on their density."""

from typing import Any

import gymnasium as gym
import numpy as np


class Scaled(gym.RewardWrapper):
    """The agent sees scaled rewards. Scores stay in the environment's own units."""

    def __init__(self, env: gym.Env, factor: float) -> None:
        super().__init__(env)
        self.factor = factor

    def reward(self, reward: Any) -> float:
        return self.factor * reward


class Beacon(gym.Env):
    """Walk from the south-west of a square to a small disc in the north-east, for the only reward."""

    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(4)
    moves = 0.08 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0, 0.3, 2)
        return self.place.astype(np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.place = (self.place + self.moves[action] + self.np_random.normal(0, 0.01, 2)).clip(0, 1)
        arrived = bool(np.linalg.norm(self.place - 0.8) < 0.1)
        return self.place.astype(np.float32), float(arrived), arrived, False, {}


gym.register("Beacon-v0", Beacon, max_episode_steps=100)
