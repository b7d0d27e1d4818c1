"""Builds a Gymnasium environment from its id."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from torchtrace.envs.extras import register_family
from torchtrace.errors import UsageError

Env = gym.Env[Any, Any]


class OwnReturn(gym.Wrapper[Any, Any, Any, Any]):
    """Totals the rewards beneath the user's wrappers. ``total`` is None once one is not a number."""

    total: float | None = 0.0

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        try:
            self.total += float(result[1] if isinstance(result[1], float) else np.asarray(result[1]).item())  # type: ignore[operator]
        except (TypeError, ValueError):
            self.total = None
        return result


def layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


@dataclass(frozen=True)
class EnvFactory:
    """Makes copies of one environment. It can be pickled, for worker processes."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Callable[[Env], Env]] = ()

    def __call__(self, **extra: Any) -> Env:
        register_family(self.id)
        try:
            # A refused id would otherwise be announced twice: as a warning and as the error.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                # Intake checks every step, where Gymnasium's checker takes the first, with warnings.
                env: Env = gym.make(self.id, **{"disable_env_checker": True, **self.kwargs, **extra})
        except gym.error.NameNotFound as error:
            raise UsageError(f"env: {error} For one of your own, write env=module:{self.id}") from error
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"env: cannot make {self.id!r}: {error}") from error
        except Exception as error:
            if not self.kwargs and not extra:
                raise
            cause = str(error).partition(" was raised from the environment creator")[0]
            raise UsageError(f"env_kwargs: {self.id} raised {type(error).__name__}: {cause}") from error
        for wrap in [OwnReturn, *self.wrappers] if self.wrappers else ():
            try:
                env = wrap(env)
            except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
                raise UsageError(f"wrappers: {error}") from error
        return env
