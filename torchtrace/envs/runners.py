"""Steps environments, resets them as their episodes end, and records the episodes.

A step that follows an episode's end only resets, as in Gymnasium's next-step mode. Agents therefore
see both the final observation and the next first one.
"""

import pickle
from typing import Any, NamedTuple

from numpy.typing import NDArray

from torchtrace.envs.make import RETURN_KEY, EnvFactory
from torchtrace.envs.saving import snapshot
from torchtrace.policies import find_mask
from torchtrace.spaces import Task, TimeStep


class Episode(NamedTuple):
    step: int
    """How many transitions all the environments had made when it ended."""
    total_reward: float
    length: int


class SingleEnv:
    """One environment, without the cost of a vector env's batching."""

    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        self.env, self.task = make_env(), task
        self.steps = 0
        self.episodes: list[Episode] = []
        self.total_reward = 0.0
        self._length, self._ended = 0, True

    def reset(self, seed: int | None = None) -> TimeStep:
        obs, info = self.env.reset(seed=seed)
        self._length, self._ended = 0, False
        return TimeStep(obs, find_mask(obs, info) if self.task.masked else None, 0.0, False, False, True)

    def step(self, actions: NDArray[Any]) -> TimeStep:
        if self._ended:
            return self.reset()
        obs, reward, terminated, truncated, info = self.env.step(self.task.env_action(actions))
        self.steps += 1
        self._length += 1
        self.total_reward = info[RETURN_KEY]
        if terminated or truncated:
            self._ended = True
            self.episodes.append(Episode(self.steps, self.total_reward, self._length))
        mask = find_mask(obs, info) if self.task.masked else None
        return TimeStep(obs, mask, reward, terminated, truncated, False)

    def snapshot(self) -> bytes | None:
        env = snapshot(self.env)
        return env and pickle.dumps((env, self._length, self._ended))

    def restore(self, data: bytes) -> None:
        env, self._length, self._ended = pickle.loads(data)
        self.env.close()
        self.env = pickle.loads(env)

    def close(self) -> None:
        self.env.close()
