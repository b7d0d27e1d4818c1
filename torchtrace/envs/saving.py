"""Saves an environment in the middle of an episode, where that can be done."""

import pickle
from typing import Any, SupportsFloat

import cloudpickle
import gymnasium as gym

from torchtrace.envs.make import Env


def snapshot(env: Env) -> bytes | None:
    """None if the environment cannot be saved."""
    # These (Box2D, MuJoCo, Atari) pickle without complaint, but only their constructor's arguments.
    if isinstance(env.unwrapped, gym.utils.EzPickle):
        return None
    try:
        return cloudpickle.dumps(env)
    except Exception:  # whatever the environment's own pickling raises
        return None


class Restorable(gym.Wrapper[Any, Any, Any, Any]):
    """Gives a vector env's ``get_attr`` and ``set_attr`` a handle on the whole environment."""

    _ended = False

    @property
    def saved(self) -> bytes | None:
        return snapshot(self)

    @saved.setter
    def saved(self, data: bytes) -> None:
        self.env.close()
        vars(self).update(vars(pickle.loads(data)))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._ended = False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._ended:
            # Only after a restore: the new vector env does not know that this one is due a reset.
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        result = self.env.step(action)
        self._ended = result[2] or result[3]
        return result
