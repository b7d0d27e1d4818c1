"""Mountain cliff, from De Asis et al. (2018)."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv
from numpy.typing import NDArray


class MountainCliff(MountainCarEnv):
    """Mountain car without the wall on the left: going over costs 100, and restarts the car in the valley."""

    def step(self, action: int) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        if self.state[0] <= self.min_position:
            obs, reward = self.reset()[0], -100.0
        return obs, reward, terminated, truncated, info
