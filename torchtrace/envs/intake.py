"""The one place that takes in what an environment gives. It holds each part to its space."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchtrace._nest import Nest, map_leaves
from torchtrace.errors import UsageError
from torchtrace.policies import find_mask
from torchtrace.spaces import Field, Task, TimeStep

# Up to this size, Python sums an array's entries sooner than NumPy starts.
_SMALL = 32
_FLAGS = np.dtype(bool)


def blank_timestep(task: Task, rows: int) -> TimeStep:
    """Arrays for one time step of several environments."""
    obs = map_leaves(lambda field: np.zeros((rows, *field.shape), field.dtype), task.observation)
    mask = np.ones((rows, task.actions), bool) if task.masked else None
    return TimeStep(obs, mask, torch.zeros(rows).numpy(), *(np.zeros(rows, bool) for _ in range(3)))


class Intake:
    """Writes one environment's time steps into its row of ``timestep``."""

    def __init__(self, task: Task, timestep: TimeStep, row: int) -> None:
        self._timestep, self._row = timestep, row
        self._has_no_mask = task.action.categorical and not task.masked
        self._put_obs = _writer("the observation", task.observation, timestep.obs, row)

    def put(self, obs: Any, info: Any, reward: float, terminated: bool, truncated: bool, first: bool) -> None:
        row, (_, masks, rewards, terminations, truncations, firsts) = self._row, self._timestep
        self._put_obs(obs)
        rewards[row], terminations[row], truncations[row], firsts[row] = reward, terminated, truncated, first
        if masks is not None:
            masks[row] = _mask(find_mask(obs, info), masks.shape[1], terminated)
        elif self._has_no_mask and (info or type(obs) is dict) and find_mask(obs, info) is not None:
            raise UsageError(
                "env: it gives an action_mask, but its first reset gave none; give one there too"
            )


def as_number(name: str, value: Any) -> float:
    try:
        number = float(value if isinstance(value, float | int) else np.asarray(value).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"env: {name} must be one finite number, got {value!r:.60}")
    return number


def _mask(given: Any, actions: int, terminated: bool) -> Any:
    if given is not None and np.shape(given) != (actions,):
        raise UsageError(f"env: action_mask must have {actions} entries, got {given!r:.60}")
    entries = [] if given is None else np.asarray(given).tolist()
    if not set(entries) <= {0, 1}:
        raise UsageError(
            f"env: action_mask must be 1 for an allowed action and otherwise 0, got {given!r:.60}"
        )
    if not (terminated or any(entries)):
        raise UsageError("env: action_mask is missing, or allows no action, before the episode terminates")
    return entries or False


def _writer(name: str, field: Nest, arrays: Nest, row: int) -> Callable[[Any], None]:
    if isinstance(field, Field):
        return _field_writer(name, field, arrays[row, ...])
    keys = list(field) if isinstance(field, dict) else range(len(field))
    parts = [(key, _writer(f"{name}[{key!r}]", field[key], arrays[key], row)) for key in keys]

    def write(obs: Any) -> None:
        if isinstance(field, dict):
            fits = isinstance(obs, Mapping) and obs.keys() >= field.keys()
        else:
            fits = hasattr(obs, "__len__") and not isinstance(obs, Mapping) and len(obs) == len(field)
        if not fits:
            raise UsageError(f"env: {name} must have the parts {list(keys)} of its space, got {obs!r:.60}")
        for key, part in parts:
            part(obs[key])

    return write


def _field_writer(name: str, field: Field, cell: NDArray[Any]) -> Callable[[Any], None]:
    shape, dtype, is_float, entries = field.shape, field.dtype, field.dtype.kind == "f", cell.reshape(-1)
    states = range(int(field.low), int(field.high) + 1) if field.is_strict and not shape else range(0)

    def write(value: Any) -> None:
        if type(value) is int and value in states:
            cell[()] = value
            return
        if type(value) is np.ndarray and value.shape == shape and value.dtype in (dtype, _FLAGS):
            cell[...] = value
        else:
            _convert(name, value, cell)
        if is_float:
            is_finite = len(entries) <= _SMALL and math.isfinite(sum(entries.tolist()))
            if not (is_finite or np.isfinite(cell).all()):
                raise UsageError(f"env: {name} must be finite, got {value!r:.60}")
        elif field.is_strict and np.count_nonzero((cell < field.low) | (cell > field.high)):
            raise UsageError(
                f"env: {name} must be from {field.low} to {field.high}, as its space says; got {value!r:.60}"
            )

    return write


def _convert(name: str, value: Any, cell: NDArray[Any]) -> None:
    try:
        array = np.asarray(value)
        # A single number may come bare or in an array of one.
        fits = array.dtype.kind in "biuf" and (array.shape == cell.shape or array.size == cell.size == 1)
    except (ValueError, TypeError):
        fits = False
    if fits:
        with np.errstate(all="ignore"):
            cell[...] = array = array.reshape(cell.shape)
    if not fits or (
        cell.dtype.kind != "f"
        and not np.can_cast(array.dtype, cell.dtype)
        and np.count_nonzero(cell != array)
    ):
        raise UsageError(
            f"env: {name} must be {cell.dtype} of shape {list(cell.shape)}, as its space says; "
            f"got {value!r:.60}"
        )
