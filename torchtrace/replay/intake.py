"""Reads steps as environments and users hand them over."""

import math
from typing import Any, NamedTuple

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.policies import find_mask
from torchtrace.replay.frames import as_array


class RawStep(NamedTuple):
    obs: Nest
    action: Any
    reward: Any
    next_obs: Nest
    terminated: Any
    truncated: Any
    mu: Any
    next_mask: Any
    active: Any


def split_steps(
    given: RawStep, info: dict[str, Any] | None, envs: int | None, *, same_step: bool
) -> list[RawStep]:
    """One step for each environment, with its mask and its true final observation."""
    mask = find_mask(given.next_obs, info) if given.next_mask is None else given.next_mask
    if envs is None:
        return [given if mask is None else given._replace(next_mask=mask)]

    columns = []
    for name, value in zip(RawStep._fields, given._replace(next_mask=mask), strict=True):
        if value is None or (isinstance(value, bool | float) and name in ("truncated", "mu", "active")):
            columns.append([value] * envs)
            continue
        arrays = map_leaves(as_array, value) if name.endswith("obs") else as_array(value)
        if any(array.shape[:1] != (envs,) for array in leaves(arrays)):
            raise ValueError(f"with num_envs={envs}, {name} needs a leading dimension of {envs}")
        is_nest = isinstance(arrays, dict | tuple)
        columns.append([_row(arrays, env) for env in range(envs)] if is_nest else list(arrays))
    steps = [RawStep(*row) for row in zip(*columns, strict=True)]

    for env, step in enumerate(steps):
        if info is not None and "final_obs" in info and (step.terminated or step.truncated):
            final_obs, final_mask = info["final_obs"][env], step.next_mask
            if given.next_mask is None and mask is not None:
                in_info = find_mask(None, info.get("final_info"))
                final_mask = find_mask(final_obs, None if in_info is None else {"action_mask": in_info[env]})
            steps[env] = step._replace(next_obs=final_obs, next_mask=final_mask)
        elif same_step and (step.terminated or step.truncated):
            raise ValueError("with same-step autoreset the final observations are in info: pass info= to add")
    return steps


def make_record(step: RawStep) -> dict[str, Any]:
    """The step's checked numbers, by column."""
    action, reward = _number("action", step.action), float(_number("reward", step.reward))
    if action < 0 or action % 1:
        raise ValueError(f"action must be an index into the network's outputs, got {action!r}")
    if not math.isfinite(reward):
        raise ValueError(f"reward must be finite, got {reward}")
    record: dict[str, Any] = {"action": int(action), "reward": reward, "terminated": bool(step.terminated)}
    if step.mu is not None:
        record["mu"] = mu = float(_number("mu", step.mu))
        if not 0 < mu <= 1 + 1e-6:
            raise ValueError(f"mu is the probability of the action taken, so it must be in (0, 1]; got {mu}")
    if step.next_mask is not None:
        record["next_mask"] = mask = as_array(step.next_mask).astype(bool)
        if not (step.terminated or mask.any()):
            raise ValueError("next_mask allows no action, but the episode has not terminated")
    return record


def _row(arrays: Nest, env: int) -> Nest:
    return map_leaves(lambda array: array[env], arrays)


def _number(name: str, value: Any) -> float:
    if isinstance(value, int | float):
        return value
    array = as_array(value)
    if array.size != 1:
        raise ValueError(
            f"{name} must be one number, got shape {list(array.shape)}; "
            "check the order of the arguments, or for a batch set num_envs"
        )
    return array.item()
