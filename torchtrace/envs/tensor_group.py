"""Several tensor environments, stepped as ``Runner`` steps Gymnasium's, and the log of their episodes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtrace._arrays import numbered, put
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.draws import Random
from torchtrace.envs.runner import Episode
from torchtrace.envs.tensor import TensorEnv
from torchtrace.errors import UsageError
from torchtrace.spaces import Field, Task, TimeStep


class EnvState(NamedTuple):
    """With a row for each environment."""

    inner: Nest
    random: Tensor
    total: Tensor
    length: Tensor
    ended: Tensor
    misfit: Tensor
    """Whether it has ever given a number that is not finite, or a class that its space lacks."""


class TensorGroup:
    """A step that follows an episode's end only resets, and so does the first."""

    def __init__(self, env: TensorEnv, task: Task, device: torch.device) -> None:
        self.env, self.task, self.device = env.to(device), task, device
        self.is_original = hasattr(getattr(env, "inner", env), "action_space")
        """Whether Gymnasium's environment is this one. A twin of another has no spaces of its own."""
        self.action_bounds, self.bounds = map_leaves(
            lambda field: torch.stack([torch.tensor(field.low), torch.tensor(field.high)]).to(device),
            (task.action, task.observation),
        )

    def init(self, seeds: list[int]) -> EnvState:
        """The seeds are below 2⁶³."""
        random = torch.tensor(seeds, device=self.device)
        with self.device:
            example = self.env.initial_state(Random(random[0]))
        inner = map_leaves(lambda leaf: leaf.new_zeros(len(seeds), *leaf.shape), example)
        zeros = torch.zeros_like(random)
        return EnvState(inner, random, zeros.double(), zeros, zeros == 0, zeros != 0)

    def step(self, state: EnvState, action: Tensor) -> tuple[EnvState, TimeStep]:
        """``action`` is the agent's."""
        task, first, (low, high) = self.task, state.ended, self.action_bounds
        if task.action.categorical:
            action = action + int(task.action.low)
        else:
            action = task.rescaled(action, low, high)
            action = (action if low.is_floating_point() else action.round()).clamp(low, high).to(low.dtype)
        with self.device:
            inner, random, obs, reward, terminated, *mask = torch.vmap(self._one)(
                state.inner, state.random, action, first
            )
        reward, terminated = reward.masked_fill(first, 0), terminated & ~first
        length = (state.length + 1).masked_fill(first, 0)
        truncated = length >= task.time_limit if task.time_limit else torch.zeros_like(first)
        misfit = state.misfit | ~reward.isfinite()
        for field, bounds, leaf in zip(*map(leaves, (task.observation, self.bounds, obs)), strict=True):
            misfit = misfit | _misfits(field, bounds, leaf)
        if mask:
            if mask[0].shape[1:] != (task.actions,):
                raise UsageError(f"env: action_mask must have {task.actions} entries")
            misfit = misfit | ~(mask[0].any(-1) | terminated)
        if misfit.is_cpu and not torch.compiler.is_compiling():
            check_fit(misfit)  # before an eager step trips over it
        obs = map_leaves(lambda leaf, bounds: leaf.to(bounds.dtype), obs, self.bounds)
        total = state.total.masked_fill(first, 0) + reward
        reward = reward.to(torch.get_default_dtype())
        return (
            EnvState(inner, random, total, length, terminated | truncated, misfit),
            TimeStep(obs, mask[0].bool() if mask else None, reward, terminated, truncated, first),
        )

    def try_out(self) -> None:
        """Raises what a step would, such as vmap's error for a branch on a tensor."""
        task, state = self.task, self.init([0])
        action = state.length if task.action.categorical else state.total.new_zeros(1, task.actions).float()
        self.step(state, action)

    def infos(self, state: EnvState, keys: list[str]) -> dict[str, Tensor]:
        """Those that the environment has."""

        def one(inner: Nest) -> dict[str, Tensor]:
            return {key: value.double() for key, value in self.env.info(inner).items() if key in keys}

        return torch.vmap(one)(state.inner) if keys else {}

    def _one(self, state: Nest, position: Tensor, action: Tensor, resets: Tensor) -> tuple[Any, ...]:
        random = Random(position)
        moved, reward, terminated = self.env.transition(state, action, random)
        state = map_leaves(_chosen_by(resets), self.env.initial_state(random), moved)
        reward = torch.zeros_like(resets, dtype=torch.float64) + reward
        terminated = torch.zeros_like(resets) | terminated
        if reward.ndim or terminated.ndim:
            raise UsageError("env: transition must give one reward and one flag, without an axis")
        mask = self.env.allowed_actions(state)
        results = (state, random.position, self.env.observe(state), reward, terminated)
        return results if mask is None else (*results, mask)


class EpisodeLog(NamedTuple):
    """The latest episodes to have ended, in a ring with a spare last row."""

    rows: Tensor
    """The run's steps at its end, its return and its length."""
    infos: dict[str, Tensor] | None
    written: Tensor

    @classmethod
    def empty(cls, size: int, infos: dict[str, Tensor], device: torch.device) -> "EpisodeLog":
        rows = torch.zeros(size + 1, 3, dtype=torch.float64, device=device)
        return cls(rows, dict.fromkeys(infos, rows[:, 0]) or None, torch.tensor(0, device=device))

    def noted(self, envs: EnvState, infos: dict[str, Tensor], steps: Tensor) -> "EpisodeLog":
        size, (numbers, written) = len(self.rows) - 1, numbered(self.written, envs.ended, None)
        rows = torch.stack([steps.double().expand_as(envs.total), envs.total, envs.length.double()], -1)
        places = torch.where(envs.ended, numbers % size, size)
        return EpisodeLog(put(self.rows, places, rows), put(self.infos, places, infos), written)

    def since(self, read: int) -> list[tuple[int, Episode]]:
        places = np.arange(read, int(self.written)) % (len(self.rows) - 1)
        infos = {key: values.numpy(force=True)[places].tolist() for key, values in (self.infos or {}).items()}
        return [
            (int(step), Episode(total, int(length), {key: values[index] for key, values in infos.items()}))
            for index, (step, total, length) in enumerate(self.rows.numpy(force=True)[places].tolist())
        ]


def check_fit(misfit: Tensor) -> None:
    if any(misfit.tolist()):
        raise UsageError(
            "env: it gave a number that is not finite, a class that its space lacks, or no allowed "
            "action; tensor_env=false says which"
        )


def _chosen_by(resets: Tensor) -> Any:
    def choose(initial: Tensor, moved: Tensor) -> Tensor:
        if (initial.shape, initial.dtype) != (moved.shape, moved.dtype):
            raise UsageError(
                f"env: transition turns a state's {initial.dtype} of shape {list(initial.shape)} into "
                f"{moved.dtype} of {list(moved.shape)}"
            )
        return torch.where(resets, initial, moved)

    return choose


def _misfits(field: Field, bounds: Tensor, obs: Tensor) -> Any:
    if obs.shape[1:] != field.shape:
        raise UsageError(
            f"env: the observation must have shape {list(field.shape)}, as its space says; "
            f"got {list(obs.shape[1:])}"
        )
    wrong = (obs < bounds[0]) | (obs > bounds[1]) if field.is_strict else ~obs.isfinite()
    return wrong.reshape(len(obs), -1).any(-1)
