"""The standing tensors from which a step function reads the latest time step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import map_leaves
from torchtrace.agents.mirror import Mirror
from torchtrace.errors import UsageError
from torchtrace.spaces import Task, TimeStep


class Inbox:
    """``now`` holds the time step as ``[num_envs, ...]`` tensors; ``arrays`` is the same on the host.

    ``noise`` is fresh at each step: exponential for discrete actions, normal for continuous ones.
    """

    def __init__(self, task: Task, num_envs: int, seed: int, device: torch.device) -> None:
        def batch(*shape: int, dtype: Any) -> Any:
            return np.zeros((num_envs, *shape), dtype)

        real = torch.zeros(0).numpy().dtype
        self.arrays = TimeStep(
            obs=map_leaves(lambda field: batch(*field.shape, dtype=field.dtype), task.observation),
            mask=batch(task.actions, dtype=bool) if task.masked else None,
            reward=batch(dtype=real),
            terminated=batch(dtype=bool),
            truncated=batch(dtype=bool),
            first=batch(dtype=bool),
        )
        self.generator = np.random.default_rng(seed)
        self._draw: Any = (
            self.generator.standard_exponential if task.action.categorical else self.generator.standard_normal
        )
        self._noise = batch(task.actions, dtype=real)
        self._nested = isinstance(task.observation, dict | tuple)
        self._on_host = device.type == "cpu"
        self._mirror = Mirror((self.arrays, self._noise), device)
        self.now: TimeStep = self._mirror.tensors[0]
        self.noise: Tensor = self._mirror.tensors[1]
        if self._on_host:
            self.arrays, self._noise = map_leaves(
                lambda t: t if t is None else t.numpy(), self._mirror.tensors
            )

    def put(self, timestep: TimeStep) -> None:
        obs, mask, reward, terminated, truncated, first = self.arrays
        if self._nested:
            map_leaves(lambda array, leaf: array.__setitem__(slice(None), leaf), obs, timestep.obs)
        else:
            obs[:] = timestep.obs
        _, allowed, reward[:], terminated[:], truncated[:], first[:] = timestep
        if mask is not None:
            mask[:] = False if allowed is None else allowed
            if not (mask.any(1) | terminated).all():
                raise UsageError(
                    "env: action_mask is missing, or allows no action, before the episode terminates"
                )
        self._draw(None, self._noise.dtype, out=self._noise)
        if not self._on_host:
            self._mirror.put((self.arrays, self._noise))
