"""Translates Gymnasium's spaces into a ``Task``."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from torchtrace._nest import Nest
from torchtrace.envs.make import EnvFactory
from torchtrace.errors import UsageError
from torchtrace.policies import find_mask
from torchtrace.spaces import Field, Task


def describe(make_env: EnvFactory) -> Task:
    with closing(make_env()) as env:
        obs, info = env.reset(seed=0)
    if not isinstance(env.action_space, spaces.Discrete | spaces.Box):
        raise UsageError(
            f"env: no algorithm takes {type(env.action_space).__name__} actions; wrap them as Discrete "
            "(any algo) or Box (algo=actor_critic)"
        )
    if any(isinstance(layer, gym.wrappers.NormalizeObservation) for layer in _layers(env)):
        raise UsageError(
            "wrappers: NormalizeObservation would start from nothing in each evaluation; "
            "remove it, and use normalize.observations=true"
        )
    action = _fields(env.action_space)
    masked = action.categorical and find_mask(obs, info) is not None
    return Task(_fields(env.observation_space), action, masked, _frame_stack(env))


def _layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment."""
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _frame_stack(env: Any) -> int | None:
    """The depth of a frame stack that no later wrapper can have changed."""
    harmless = gym.RewardWrapper | gym.ActionWrapper | gym.wrappers.TimeLimit
    last = next(layer for layer in _layers(env) if not isinstance(layer, harmless))
    return last.stack_size if isinstance(last, gym.wrappers.FrameStackObservation) else None


def _fields(space: spaces.Space[Any]) -> Nest:
    match space:
        case spaces.Box():
            return Field(space.low, space.high)
        case spaces.Discrete():
            return Field(np.array(space.start), np.array(space.start + space.n - 1), categorical=True)
        case spaces.MultiDiscrete():
            return Field(space.start, space.start + space.nvec - 1, categorical=True)
        case spaces.MultiBinary():
            return Field(np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype))
        case spaces.Dict():
            return {key: _fields(part) for key, part in space.spaces.items()}
        case spaces.Tuple():
            return tuple(_fields(part) for part in space.spaces)
    raise UsageError(
        f"env: no algorithm takes {type(space).__name__} observations; wrap them as Box, Discrete, "
        "MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
    )
