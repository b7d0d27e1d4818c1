"""Several environments in step, in this process or in one process each."""

import os
import pickle
import signal
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from torchtrace._signals import STOP_SIGNALS
from torchtrace.envs.make import RETURN_KEY, EnvFactory
from torchtrace.envs.runners import Episode
from torchtrace.envs.saving import Restorable
from torchtrace.policies import find_mask
from torchtrace.spaces import Task, TimeStep


class VectorEnvs:
    """The batched counterpart of ``SingleEnv``. Steps that only reset are not counted."""

    def __init__(self, make_env: EnvFactory, task: Task, count: int, *, asynchronous: bool) -> None:
        kind = gym.vector.AsyncVectorEnv if asynchronous else gym.vector.SyncVectorEnv
        # Agents copy what they keep, so the vector env need not.
        self.env: Any = kind([partial(_member, make_env, os.getpid())] * count, copy=False)
        self.task = task
        self.steps = 0
        self.episodes: list[Episode] = []
        self._lengths, self._ended = np.zeros(count, np.int64), np.ones(count, bool)

    def reset(self, seed: int | None = None) -> TimeStep:
        count = len(self._ended)
        # Gymnasium's own seed + i would give runs with neighbouring seeds the same environments.
        seeds = None if seed is None else np.random.SeedSequence([seed, 2]).generate_state(count).tolist()
        obs, info = self.env.reset(seed=seeds)
        self._lengths, self._ended = np.zeros(count, np.int64), np.zeros(count, bool)
        return TimeStep(obs, self._mask(obs, info), 0.0, False, False, np.ones(count, bool))

    def step(self, actions: NDArray[Any]) -> TimeStep:
        action = self.task.action
        obs, reward, terminated, truncated, info = self.env.step(
            actions + action.low if action.categorical else self.task.bounded(actions)
        )
        first, self._ended = self._ended, terminated | truncated
        self.steps += len(first) - int(np.count_nonzero(first))
        self._lengths = (self._lengths + 1) * ~first
        for env in self._ended.nonzero()[0]:
            self.episodes.append(Episode(self.steps, float(info[RETURN_KEY][env]), int(self._lengths[env])))
        return TimeStep(obs, self._mask(obs, info), reward, terminated, truncated, first)

    def snapshot(self) -> bytes | None:
        members = self.env.get_attr("saved")
        return pickle.dumps((members, self._lengths, self._ended)) if all(members) else None

    def restore(self, data: bytes) -> None:
        members, self._lengths, self._ended = pickle.loads(data)
        self.env.set_attr("saved", members)

    def close(self) -> None:
        self.env.close()

    def _mask(self, obs: Any, info: dict[str, Any]) -> Any:
        return find_mask(obs, info) if self.task.masked else None


def _member(make_env: EnvFactory, parent: int) -> Restorable:
    if os.getpid() != parent:
        # Ctrl-C and Slurm signal the workers too, which must live until the run has saved them.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    return Restorable(make_env())
