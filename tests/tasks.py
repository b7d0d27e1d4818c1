"""Small environments and networks, written as a user would write them."""

import copy
import os
import signal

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

SPACES = {
    "float64": gym.spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": gym.spaces.Box(-1, 1, ()),
    "integers": gym.spaces.Box(-5, 5, (2,), np.int16),
    "discrete": gym.spaces.Discrete(3, start=-1),
    "multi_discrete": gym.spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
    "multi_binary": gym.spaces.MultiBinary(4),
    "channels_last": gym.spaces.Box(0, 1, (5, 6, 2), bool),
    "channels_first": gym.spaces.Box(0, 255, (3, 36, 40), np.uint8),
    "byte": gym.spaces.Box(0, 255, (1,), np.uint8),
    "minatar": gym.spaces.Box(0, 1, (10, 10, 4), bool),
    "grey": gym.spaces.Box(0, 255, (6, 6), np.uint8),
}
SPACES["nested"] = gym.spaces.Dict(
    z=gym.spaces.Tuple([SPACES["discrete"], SPACES["channels_last"]]),
    a=SPACES["multi_discrete"],
    m=SPACES["float64"],
)


class Lottery(gym.Env):
    """Random observations and masks, actions that start at 5, and an error for a forbidden one."""

    def __init__(self, space="nested"):
        self.observation_space = gym.spaces.Text(3) if space == "text" else copy.deepcopy(SPACES[space])
        self.action_space = gym.spaces.Discrete(4, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.mask = self.np_random.permutation(np.int8([1, 0, *self.np_random.integers(2, size=2)]))
        return self.observation_space.sample(), {"action_mask": self.mask}

    def step(self, action):
        assert action in self.action_space
        assert self.mask[action - 5]
        obs, info = self.reset()
        terminated = self.np_random.random() < 0.1
        return obs, float(action), terminated, False, {"action_mask": info["action_mask"] * (not terminated)}


gym.register("Lottery-v0", Lottery, max_episode_steps=8)


class Fragile(gym.Wrapper):
    """Sends its process the signal $STOP_WITH at step $STOP_AT, and uses NumPy's global generator."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == int(os.environ.get("STOP_AT", 0)):
            del os.environ["STOP_AT"]
            signal.raise_signal(getattr(signal, os.environ["STOP_WITH"]))
        obs, reward, *rest = self.env.step(action)
        return obs, reward + np.random.random() / 8, *rest


class Unsaveable(Corridor, gym.utils.EzPickle):
    def __init__(self, length=6):
        Corridor.__init__(self, length)
        gym.utils.EzPickle.__init__(self, length)


gym.register("Unsaveable-v0", Unsaveable)


class Rest(Corridor):
    """One state and one action, which pays 1 for ever."""

    def __init__(self):
        super().__init__(length=0, actions=1)

    def step(self, action):
        return 0, 1.0, False, False, {}


gym.register("Rest-v0", Rest)
