"""Reads and checks steps as users' loops hand them to the buffer: one, or a batch with ``lead`` rows."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.policies import find_mask
from torchtrace.replay.ring import Storage

Record = dict[str, Any]
"""A step's columns. For a single step, a number may be Python's own."""
Lead = tuple[int, ...]


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    array = np.asarray(value)
    # Python's floats carry no chosen precision, so they take torch's.
    is_plain_float = array.dtype == np.float64 and not isinstance(value, np.generic)
    return torch.as_tensor(array, dtype=torch.get_default_dtype()).numpy() if is_plain_float else array


def holds(condition: Any) -> bool:
    """For every row."""
    if type(condition) in (bool, np.bool_):
        return condition
    return np.count_nonzero(condition) == condition.size


def flags(name: str, value: Any, lead: Lead) -> Any:
    """One flag may stand for every row."""
    if type(value) is bool:
        return np.full(lead, value) if lead else value
    array = _rows(name, as_array(value), lead if np.ndim(value) else ())
    if array.shape == lead and array.dtype == bool and lead:
        return array
    if array.size not in (1, math.prod(lead)):
        raise ValueError(
            f"{name} must be one flag, got shape {list(array.shape)}; "
            "check the order of the arguments, or for a batch set num_envs"
        )
    return np.broadcast_to(array.astype(bool).reshape(-1), lead) if lead else bool(array.item())


def make_record(
    action: Any, reward: Any, terminated: Any, mu: Any, mask: Any, extras: Any, lead: Lead
) -> Record:
    record = {
        "action": _action(action, lead),
        "reward": _numbers("reward", reward, lead),
        "terminated": terminated,
    }
    if mu is not None:
        record["mu"] = _numbers("mu", np.full(lead, mu) if lead and isinstance(mu, float) else mu, lead)
    if mask is not None:
        record["next_mask"] = _rows("next_mask", as_array(mask), lead).astype(bool, copy=False)
    if extras is not None and leaves(extras):
        record["extras"] = map_leaves(lambda leaf: _rows("extras", as_array(leaf), lead), extras)
    return record


def check_record(record: Record, columns: Record, lead: Lead) -> None:
    """Refuse what is unlike the first step, or cannot be right."""
    if record.keys() != columns.keys():
        raise ValueError(f"{min(record.keys() ^ columns.keys())} must be given with every step or with none")
    for name, value in record.items():
        _check_fit(name, value, columns[name], lead)
    action, reward, mu = record["action"], record["reward"], record.get("mu")
    if not (math.isfinite(reward) if type(reward) is float else holds(np.isfinite(reward))):
        raise ValueError(f"reward must be finite, got {reward}")
    is_index = (
        type(columns["action"]) is np.ndarray
        and columns["action"].ndim == 1
        and columns["action"].dtype.kind == "i"
    )
    if is_index and not holds(action >= 0):
        raise ValueError(f"action must be an index into the network's outputs, got {action!r}")
    if mu is not None and not holds((mu > 0) & (mu <= 1 + 1e-6 if is_index else mu < math.inf)):
        raise ValueError(
            f"mu is the probability of the action taken, or a continuous one's density; got {mu}"
        )
    if "next_mask" in record and not holds(record["next_mask"].any(-1) | record["terminated"]):
        raise ValueError("next_mask allows no action, but the episode has not terminated")


def checked_leaves(name: str, observation: Nest, storage: Storage, lead: Lead) -> list[NDArray[Any]]:
    """The leaves in the stored dtypes, refusing what would not survive the cast."""
    layout = storage.layout
    if type(observation) is np.ndarray and observation.shape[: len(lead)] == lead:
        if [(observation.shape[len(lead) :], observation.dtype)] == layout:
            return [observation]
    elif isinstance(observation, dict) and observation.keys() != getattr(storage.template, "keys", set)():
        raise ValueError(f"{name} has the keys {sorted(observation)}, unlike the first observation")
    found = [_rows(name, as_array(leaf), lead) for leaf in leaves(observation)]
    if len(found) != len(layout):
        raise ValueError(f"{name} has {len(found)} parts, but the first observation had {len(layout)}")
    return [_cast(name, array, *kind, lead) for array, kind in zip(found, layout, strict=True)]


def first_row(name: str, nest: Nest, lead: Lead) -> Nest:
    arrays = map_leaves(lambda leaf: _rows(name, as_array(leaf), lead), nest)
    return map_leaves(lambda array: array[0, ...], arrays) if lead else arrays


def with_final_observations(next_obs: Nest, mask: Any, ended: Any, info: dict[str, Any]) -> tuple[Nest, Any]:
    """Under same-step autoreset, an episode's last observation and mask are in ``info``."""
    next_obs, mask = map_leaves(lambda leaf: as_array(leaf).copy(), (next_obs, mask))
    masks_in_info = find_mask(None, info.get("final_info"))
    for env in ended.nonzero()[0]:
        final = info["final_obs"][env]
        for array, leaf in zip(leaves(next_obs), leaves(final), strict=True):
            array[env] = leaf
        if mask is not None:
            found = find_mask(final, None if masks_in_info is None else {"action_mask": masks_in_info[env]})
            if found is None:
                raise ValueError("next_mask must be given with every step or with none")
            mask[env] = found
    return next_obs, mask


def _action(value: Any, lead: Lead) -> Any:
    """One whole number is an index, however it is wrapped. All else keeps its shape and type."""
    if type(value) is int and not lead:
        return value
    if isinstance(value, dict | tuple):
        return map_leaves(lambda leaf: _rows("action", as_array(leaf), lead), value)
    array = _rows("action", as_array(value), lead)
    if array.dtype.kind in "biu" and array.size == math.prod(lead):
        return array.reshape(lead).astype(np.int64, copy=False) if lead else int(array.item())
    return array


def _numbers(name: str, value: Any, lead: Lead) -> Any:
    if isinstance(value, int | float) and not lead:
        return float(value)
    array = _rows(name, as_array(value) if isinstance(value, Tensor) else np.asarray(value), lead)
    if array.size != math.prod(lead):
        return array.astype(np.float64, copy=False)
    return array.reshape(lead).astype(np.float64, copy=False) if lead else float(array.item())


def _rows(name: str, array: NDArray[Any], lead: Lead) -> NDArray[Any]:
    if lead and array.shape[:1] != lead:
        raise ValueError(f"{name} needs a leading dimension of {lead[0]}, with a row for each step")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    return array


def _check_fit(name: str, value: Any, column: Any, lead: Lead) -> None:
    if type(column) is not np.ndarray or isinstance(value, dict | tuple):
        if map_leaves(lambda _: 0, value) != map_leaves(lambda _: 0, column):
            raise ValueError(f"{name} has other parts than it had in the first step")
        map_leaves(lambda leaf, held: _check_fit(name, leaf, held, lead), value, column)
    elif type(value) is not np.ndarray:
        if column.ndim > 1:
            _cast(name, np.asarray(value), column.shape[1:], column.dtype, ())
    elif value.dtype is not column.dtype or value.shape[len(lead) :] != column.shape[1:]:
        _cast(name, value, column.shape[1:], column.dtype, lead)


def _cast(name: str, array: NDArray[Any], shape: Lead, dtype: np.dtype[Any], lead: Lead) -> NDArray[Any]:
    if array.shape[len(lead) :] != shape:
        advice = "" if lead else "; for a batch, set num_envs"
        raise ValueError(
            f"{name} has shape {list(array.shape[len(lead) :])}, but the first had {list(shape)}{advice}"
        )
    cast = array.astype(dtype, copy=False)
    if cast is not array and dtype.kind != "f" and not np.array_equal(cast, array):
        raise ValueError(f"{name} does not fit {dtype}, the dtype of the first")
    return cast
