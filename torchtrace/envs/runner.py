"""Steps one environment, resets it as its episodes end, and records the episodes."""

import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from torchtrace.envs.intake import Intake, as_number
from torchtrace.envs.make import Env, OwnReturn, layers
from torchtrace.errors import UsageError


class Episode(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]


class Runner:
    """A step that follows an episode's end only resets, as in Gymnasium's next-step mode.

    Agents therefore see both the final observation and the next first one.
    """

    def __init__(
        self, env: Env, intake: Intake, log_info: Sequence[str] = (), limit: int | None = None
    ) -> None:
        self._intake, self._log_info, self._limit = intake, log_info, limit
        self._total, self.length, self.ended = 0.0, 0, True
        self._adopt(env)

    @property
    def total_reward(self) -> float:
        """Of this episode, from beneath any wrapper that reshapes rewards, if they are numbers there."""
        own = self._meter and self._meter.total
        return self._total if own is None else own

    def reset(self, seed: int | None = None) -> None:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError("env: reset must return (obs, info), as in Gymnasium")
        self._total, self.length, self.ended = 0.0, 0, False
        if self._meter:
            self._meter.total = 0.0
        self._intake.put(*result, 0.0, False, False, True)

    def step(self, action: Any) -> Episode | None:
        """Returns the episode that this step ends."""
        if self.ended:
            self.reset()
            return None
        result = self.env.step(action)
        if len(result) != 5:
            raise UsageError(
                "env: step must return (obs, reward, terminated, truncated, info), as in Gymnasium"
            )
        obs, reward, terminated, truncated, info = result
        if type(reward) is not float or not math.isfinite(reward):
            reward = as_number("the reward", reward)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
        self._intake.put(obs, info, reward, terminated, truncated, False)
        self._total += reward
        self.length += 1
        if self._limit:
            check_length(self.length, self._limit)
        if not (terminated or truncated):
            return None
        self.ended = True
        keys = [key for key in self._log_info if isinstance(info, Mapping) and info.get(key) is not None]
        logged = {key: as_number(f"info[{key!r}], which is in log_info,", info[key]) for key in keys}
        return Episode(self.total_reward, self.length, logged)

    def snapshot(self) -> tuple[bytes, float, int, bool] | None:
        """None if the environment cannot be saved."""
        # These (Box2D, MuJoCo, Atari) pickle without complaint, but only their constructor's arguments.
        if isinstance(self.env.unwrapped, gym.utils.EzPickle):
            return None
        try:
            return cloudpickle.dumps(self.env), self._total, self.length, self.ended
        except Exception:  # whatever the environment's own pickling raises
            return None

    def restore(self, snapshot: tuple[bytes, float, int, bool]) -> None:
        env, self._total, self.length, self.ended = snapshot
        self.env.close()
        self._adopt(pickle.loads(env))

    def close(self) -> None:
        self.env.close()

    def _adopt(self, env: Env) -> None:
        self.env = env
        self._meter: Any = next((layer for layer in layers(env) if isinstance(layer, OwnReturn)), None)


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise UsageError(
            f"max_episode_length: this method waits for the end of each episode, and one has passed its "
            f"limit of {limit:,} steps. For a continuing task, use a finite n or a trace method."
        )


def _flag(name: str, value: Any) -> bool:
    number = as_number(name, value)
    if number not in (0, 1):
        raise UsageError(f"env: {name} must be true or false, got {value!r:.60}")
    return bool(number)
