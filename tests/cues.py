"""Cue, and the ways in which users' environments are unusual. The best return is 10."""

import os
import signal
import time
import types

import gymnasium as gym
import numpy as np


class Cue(gym.Env):
    """Ten steps, in each of which the action that repeats a random bit pays 1."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, scale=1.0, offset=0.0, dtype="float32"):
        self.scale, self.offset, self.world = scale, offset, types.SimpleNamespace()
        self.observation_space = gym.spaces.Box(0, 1, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.world.time = float(action == self.world.bit), self.world.time + 1
        return self.show(), reward, self.world.time >= 10, False, {"is_success": bool(reward)}

    def show(self):
        self.world.bit = self.draw()
        return np.array([self.offset + self.scale * self.world.bit], self.observation_space.dtype)

    def draw(self):
        return int(self.np_random.integers(2))


WORLD = types.SimpleNamespace()


class SharedCue(Cue):
    def __init__(self):
        super().__init__()
        self.world = WORLD


class UnseededSharedCue(SharedCue):
    def draw(self):
        return int(np.random.default_rng().integers(2))


class OnlyCue(Cue):
    made = 0

    def __init__(self):
        super().__init__()
        OnlyCue.made += 1
        if OnlyCue.made > 1:
            raise RuntimeError("the licence allows one instance")


class GlobalCue(Cue):
    def draw(self):
        return np.random.randint(2)


class LegacyCue(Cue):
    """Like bsuite's tasks, it cannot be pickled, and takes only seeds below 2³²."""

    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)
        return super().reset(seed=seed)

    def __getstate__(self):
        raise TypeError("it holds a handle")


class VectorCue(Cue):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.array([reward / 4, reward * 3 / 4]), *rest


class Summed(gym.RewardWrapper):
    def reward(self, reward):
        return reward.sum()


class Untidy(gym.Wrapper):
    """Gives a new info each time, with its mask as a list and entries that no vector env could batch."""

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {"action_mask": [1, 1], "lock": (part for part in ())}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        info = {"action_mask": [True, True], "ragged": np.zeros(1 + action), "lock": None}
        return obs.tolist(), np.float32([reward]), np.bool_(terminated), int(truncated), info


class Spoiled(gym.Wrapper):
    """From its third step on, replaces one part of what ``step`` gives."""

    def __init__(self, env, part, value):
        super().__init__(env)
        self.part, self.value, self.steps = part, value, 0

    def step(self, action):
        result, self.steps = list(self.env.step(action)), self.steps + 1
        if self.steps > 2:
            result[self.part] = self.value
        return tuple(result)


class Lives(Cue):
    """A game of three lives, each of which lasts three steps and pays 3."""

    def step(self, action):
        self.world.time += 1
        return self.show(), 1.0, self.world.time == 9, False, {"lost": self.world.time % 3 == 0}


class EpisodicLife(gym.Wrapper):
    is_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over else (self.unwrapped.show(), {})

    def step(self, action):
        obs, reward, self.is_over, truncated, info = self.env.step(action)
        return obs, np.sign(reward) / 2, info["lost"], truncated, info


class Long(Cue):
    """Pays 1 a step, up to a limit that only it knows."""

    def __init__(self, limit=None):
        super().__init__()
        self.limit = limit

    def step(self, action):
        self.world.time += 1
        return self.show(), 1.0, False, self.world.time == self.limit, {}


class Doomed(Cue):
    """At its 30th step it dies or hangs, unless the fate is "none". It writes its process id to the file."""

    def __init__(self, fate, file=os.devnull):
        super().__init__()
        self.fate, self.file, self.steps = fate, file, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30 and self.fate != "none":
            with open(self.file, "a") as file:  # noqa: PTH123
                print(os.getpid(), file=file)
            time.sleep(600) if self.fate == "hang" else os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Mission(Cue):
    """MiniGrid's observations hold a sentence too."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Dict(bit=self.observation_space, mission=gym.spaces.Text(9))

    def show(self):
        self.world.bit = self.draw()
        return {"bit": np.float32([self.world.bit]), "mission": "repeat"}


for task in (Cue, *Cue.__subclasses__(), UnseededSharedCue):
    gym.register(f"{task.__name__}-v0", task)
