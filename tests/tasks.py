"""Small environments and networks, written as a user would write them."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Pays 1 a step whatever the action, and terminates after ``length`` steps."""

    def __init__(self, length=6, actions=2):
        self.length = length
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.action_space = gym.spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place += 1
        return self.place, np.float32(1), self.place == self.length, False, {}


gym.register("Corridor-v0", Corridor)


class Treadmill(Corridor):
    """Never ends, and pays 1 a step."""

    def step(self, action):
        self.place = (self.place + 1) % 3
        return self.place, 1.0, False, False, {}


gym.register("Treadmill-v0", Treadmill)


class Aim(gym.Env):
    """One step, which costs the distance of an action in [10, 20] from 17."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        return 0, -abs(float(action[0]) - 17), True, False, {}


gym.register("Aim-v0", Aim)
