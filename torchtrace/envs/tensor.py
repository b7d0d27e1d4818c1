"""Environments written on tensors, which a run steps inside its compiled step."""

import copy
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import Nest, map_leaves
from torchtrace.draws import Random
from torchtrace.policies import find_mask


class TensorEnv(gym.Env[Any, Any]):
    """One environment as functions from state to state. Set the two spaces, as in any Gymnasium environment.

    A state is a tensor, or dicts and tuples of them. The functions are compiled and mapped over many
    environments, so they change nothing in place, neither read nor branch on a tensor's value, and draw
    only from ``random``. ``reset`` and ``step`` serve them to Gymnasium.
    """

    def initial_state(self, random: Random) -> Nest:
        raise NotImplementedError

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Nest, Any, Any]:
        """The next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError

    def observe(self, state: Any) -> Nest:
        return state

    def allowed_actions(self, state: Any) -> Tensor | None:
        """A flag for each action, if some are not always allowed. By default, the observation's mask."""
        return find_mask(self.observe(state), None)

    def info(self, state: Any) -> dict[str, Tensor]:
        """Single numbers for ``log_info``."""
        return {}

    def to(self, device: torch.device) -> Self:
        """A copy, with the tensors among its attributes on the device."""
        moved = copy.copy(self)
        vars(moved).update({k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)})
        return moved

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        gym.Env.reset(self, seed=seed)
        return self._arrive(self.initial_state(_Seeded(self.np_random)))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state = map_leaves(torch.from_numpy, self.state)
        state, reward, terminated = self.transition(state, torch.as_tensor(action), _Seeded(self.np_random))
        obs, info = self._arrive(state)
        return obs, float(reward), bool(terminated), False, info

    def _arrive(self, state: Nest) -> tuple[Any, dict[str, Any]]:
        self.state: Any = map_leaves(Tensor.numpy, state)
        mask = self.allowed_actions(state)
        obs = _as_in(self.observation_space, self.observe(state))
        info = {key: value.item() for key, value in self.info(state).items()}
        return obs, info if mask is None else info | {"action_mask": mask.numpy().astype(np.int8)}


class _Seeded(Random):
    """Draws from Gymnasium's generator, so that ``reset(seed=...)`` works as usual."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def _bits(self, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(self._generator.integers(-(2**63), 2**63, shape))


def _as_in(space: Any, obs: Nest) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _as_in(space[key], part) for key, part in obs.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_as_in, space, obs))
    return obs.item() if isinstance(space, gym.spaces.Discrete) else obs.numpy().astype(space.dtype)
