"""Reads and checks steps as users' loops hand them to the buffer."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.policies import find_mask
from torchtrace.replay.ring import Storage

Arguments = dict[str, Any]
"""Those of ``NStepReplayBuffer.add``, but for ``info``."""


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    array = np.asarray(value)
    # Python's floats carry no chosen precision, so they take torch's.
    is_plain_float = array.dtype == np.float64 and not isinstance(value, np.generic)
    return torch.as_tensor(array, dtype=torch.get_default_dtype()).numpy() if is_plain_float else array


def split_steps(
    given: Arguments, info: dict[str, Any] | None, envs: int | None, *, same_step: bool
) -> list[Arguments]:
    """One step for each environment, with its mask and its true final observation."""
    finds_mask = given["next_mask"] is None
    if finds_mask:
        given["next_mask"] = find_mask(given["next_obs"], info)
    if envs is None:
        return [given]

    steps: list[Arguments] = [{} for _ in range(envs)]
    for name, value in given.items():
        rows = [value] * envs
        if not (
            value is None
            or (isinstance(value, bool | float) and name in ("truncated", "mu", "active", "first"))
        ):
            arrays = map_leaves(as_array, value) if name.endswith("obs") else as_array(value)
            if any(array.shape[:1] != (envs,) for array in leaves(arrays)):
                raise ValueError(f"with num_envs={envs}, {name} needs a leading dimension of {envs}")
            rows = (
                [_row(arrays, env) for env in range(envs)]
                if isinstance(arrays, dict | tuple)
                else list(arrays)
            )
        for step, row in zip(steps, rows, strict=True):
            step[name] = row

    for env, step in enumerate(steps):
        if info is not None and "final_obs" in info and (step["terminated"] or step["truncated"]):
            step["next_obs"] = info["final_obs"][env]
            if finds_mask and step["next_mask"] is not None:
                in_info = find_mask(None, info.get("final_info"))
                step["next_mask"] = find_mask(
                    step["next_obs"], None if in_info is None else {"action_mask": in_info[env]}
                )
        elif same_step and (step["terminated"] or step["truncated"]):
            raise ValueError("with same-step autoreset the final observations are in info: pass info= to add")
    return steps


def make_record(step: Arguments) -> dict[str, Any]:
    """The step's checked numbers, by column."""
    action, reward = _number("action", step["action"]), float(_number("reward", step["reward"]))
    if action < 0 or action % 1:
        raise ValueError(f"action must be an index into the network's outputs, got {action!r}")
    if not math.isfinite(reward):
        raise ValueError(f"reward must be finite, got {reward}")
    record: dict[str, Any] = {"action": int(action), "reward": reward, "terminated": bool(step["terminated"])}
    if step["mu"] is not None:
        record["mu"] = mu = float(_number("mu", step["mu"]))
        if not 0 < mu <= 1 + 1e-6:
            raise ValueError(f"mu is the probability of the action taken, so it must be in (0, 1]; got {mu}")
    if step["next_mask"] is not None:
        record["next_mask"] = mask = as_array(step["next_mask"]).astype(bool)
        if not (record["terminated"] or mask.any()):
            raise ValueError("next_mask allows no action, but the episode has not terminated")
    return record


def check_record(record: dict[str, Any], columns: dict[str, Any]) -> None:
    if record.keys() != columns.keys():
        raise ValueError(f"{min(record.keys() ^ columns.keys())} must be given with every step or with none")
    if "next_mask" in record and record["next_mask"].shape != columns["next_mask"].shape[1:]:
        raise ValueError(f"next_mask has shape {list(record['next_mask'].shape)}, unlike the first mask")


def checked_leaves(name: str, observation: Nest, storage: Storage) -> list[NDArray[Any]]:
    """The leaves in the stored dtypes, refusing what would not survive the cast."""
    layout = storage.layout
    if type(observation) is np.ndarray and [(observation.shape, observation.dtype)] == layout:
        return [observation]
    if isinstance(observation, dict) and observation.keys() != getattr(storage.template, "keys", set)():
        raise ValueError(f"{name} has the keys {sorted(observation)}, unlike the first observation")
    found = leaves(observation)
    if len(found) != len(layout):
        raise ValueError(f"{name} has {len(found)} parts, but the first observation had {len(layout)}")
    for index, (shape, dtype) in enumerate(layout):
        array = found[index] = as_array(found[index])
        if array.shape != shape:
            raise ValueError(f"{name} has shape {list(array.shape)}, but the first had {list(shape)}")
        if array.dtype != dtype:
            found[index] = array.astype(dtype)
            if dtype.kind != "f" and not np.array_equal(found[index], array):
                raise ValueError(f"{name} does not fit {dtype}, the dtype of the first observation")
    return found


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
