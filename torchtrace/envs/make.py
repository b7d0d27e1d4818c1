"""Builds a Gymnasium environment from its id."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium as gym

from torchtrace.envs.extras import register_family
from torchtrace.errors import UsageError

Env = gym.Env[Any, Any]
RETURN_KEY = "own_return"


class OwnReturn(gym.Wrapper[Any, Any, Any, Any]):
    """Reports the episode's return so far, from beneath any wrapper that reshapes rewards."""

    _total = 0.0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._total = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        result[4][RETURN_KEY] = self._total = self._total + float(result[1])
        return result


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
                env: Env = OwnReturn(gym.make(self.id, **{**self.kwargs, **extra}))
        except gym.error.NameNotFound as error:
            raise UsageError(f"env: {error} For one of your own, write env=module:{self.id}") from error
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"env: cannot make {self.id!r}: {error}") from error
        except Exception as error:
            if not self.kwargs and not extra:
                raise
            cause = str(error).partition(" was raised from the environment creator")[0]
            raise UsageError(f"env_kwargs: {self.id} raised {type(error).__name__}: {cause}") from error
        for wrap in self.wrappers:
            try:
                env = wrap(env)
            except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
                raise UsageError(f"wrappers: {error}") from error
        return env
