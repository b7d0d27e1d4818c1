"""Translates Gymnasium's spaces into a ``Task``."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from torchtrace._nest import Nest
from torchtrace.envs.make import Env, layers
from torchtrace.errors import UsageError
from torchtrace.policies import find_mask
from torchtrace.spaces import Field, Task

_USABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)


def describe(env: Env, *, float64: bool) -> Task:
    """Resets it, to see whether it masks its actions. ``float64`` is whether the device has that."""
    if not isinstance(env.action_space, spaces.Discrete | spaces.Box):
        raise UsageError(
            f"env: no algorithm takes {type(env.action_space).__name__} actions; wrap them as Discrete "
            "(any algo) or Box (algo=actor_critic)"
        )
    if any(isinstance(layer, gym.wrappers.NormalizeObservation) for layer in layers(env)):
        raise UsageError(
            "wrappers: NormalizeObservation would start from nothing in each evaluation; "
            "remove it, and use normalize.observations=true"
        )
    observation, action = _fields(env.observation_space, (), float64), _fields(env.action_space, (), True)
    if isinstance(env.action_space, spaces.Box):
        action = Field(env.action_space.low, env.action_space.high)
    start = env.reset(seed=0)
    masked = action.categorical and isinstance(start, tuple) and find_mask(start[0], start[-1]) is not None
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    own = {"observation_space": env.observation_space, "action_space": env.action_space}
    return Task(
        observation,
        action,
        masked,
        _frame_stack(env),
        max(limits, default=None),
        own,
        bool(env.metadata.get("continuing")),
    )


def _frame_stack(env: Any) -> int | None:
    """The depth of a frame stack that no later wrapper can have changed."""
    harmless = (gym.RewardWrapper, gym.ActionWrapper, gym.wrappers.TimeLimit)
    last = next(layer for layer in layers(env) if not isinstance(layer, harmless))
    return last.stack_size if isinstance(last, gym.wrappers.FrameStackObservation) else None


def _fields(space: spaces.Space[Any], path: tuple[Any, ...], float64: bool) -> Nest:
    match space:
        case spaces.Box():
            return _box(space.low, space.high, float64)
        case spaces.Discrete() | spaces.MultiDiscrete():
            low = np.array(space.start, np.int64)
            high = low + np.array(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64) - 1
            return Field(low, np.asarray(high), categorical=True, is_strict=True)
        case spaces.MultiBinary():
            return Field(
                np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype), is_strict=True
            )
        case spaces.Dict():
            return {key: _part(space, key, path, float64) for key in space.spaces}
        case spaces.Tuple():
            return tuple(_fields(part, (*path, index), float64) for index, part in enumerate(space.spaces))
    place = "".join(f"[{key!r}]" for key in path)
    raise UsageError(
        f"env: no algorithm takes {type(space).__name__} observations{place and f' (obs{place})'}; "
        "wrap them as Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
    )


def _part(space: spaces.Dict, key: str, path: tuple[Any, ...], float64: bool) -> Nest:
    if not path and not isinstance(space[key], _USABLE):
        usable = ",".join(name for name, part in space.spaces.items() if isinstance(part, _USABLE))
        raise UsageError(
            f"env: no algorithm takes the {type(space[key]).__name__} under the key {key!r}; leave it out "
            f"with 'wrappers=[{{_target_:gymnasium.wrappers.FilterObservation,filter_keys:[{usable}]}}]'"
        )
    return _fields(space[key], (*path, key), float64)


def _box(low: NDArray[Any], high: NDArray[Any], float64: bool) -> Field:
    """In a dtype that torch computes with on the device."""
    dtype: Any = low.dtype
    if dtype.kind == "f":
        dtype = np.float64 if dtype.itemsize > 4 and float64 else np.float32
    elif dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.int64
    elif dtype.kind == "b":  # Inductor moves bytes many times faster than flags
        dtype = np.uint8
    is_wide = float64 and (dtype == np.float64 or (low.dtype.kind != "f" and low.dtype.itemsize >= 4))
    with np.errstate(over="ignore"):
        return Field(low.astype(dtype), high.astype(dtype), is_wide=bool(is_wide))
