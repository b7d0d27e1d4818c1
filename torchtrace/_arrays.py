"""The few array operations that NumPy and torch spell differently, and the memory that arrays need."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from torchtrace._nest import map_leaves
from torchtrace.errors import UsageError, first_line

Array = Any
"""A NumPy array or a tensor. ``take`` and ``put`` also work on nests of them."""

OVERWRITING = ContextVar("overwriting", default=False)
"""Set while the runtime runs a step whose result is about to replace the old state."""
FUSING = ContextVar("fusing", default=False)
"""Set while a step is traced for Inductor."""


@contextmanager
def holding(flag: ContextVar[bool], value: bool = True) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def take(array: Array, rows: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array.take(rows, 0)
    if not isinstance(array, Tensor):
        return map_leaves(lambda leaf: take(leaf, rows), array)
    rows = torch.as_tensor(rows, device=array.device)
    return array.index_select(0, rows.reshape(-1)).view(rows.shape + array.shape[1:])


def put(array: Array, rows: Any, values: Any) -> Array:
    """``array`` with new values in some rows. Do not use the old array again: it may be the same memory."""
    if isinstance(array, np.ndarray):
        array[rows] = values
        return array
    if not isinstance(array, Tensor):
        return map_leaves(lambda leaf, new: put(leaf, rows, new), array, values)
    rows = torch.as_tensor(rows, device=array.device)
    values = torch.as_tensor(values).to(array).expand(rows.shape + array.shape[1:])
    array = array if OVERWRITING.get() else array.clone()
    array.index_put_((rows.reshape(-1),), values.detach().reshape(-1, *array.shape[1:]))
    return array


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, bool | np.bool_):
        return chosen if condition else otherwise
    return (torch.where if isinstance(condition, Tensor) else np.where)(condition, chosen, otherwise)


def stack(arrays: list[Array]) -> Array:
    """Along a new last axis."""
    if isinstance(arrays[0], Tensor):
        return torch.stack(arrays, -1)
    together = np.array(arrays)
    return together.transpose(*range(1, together.ndim), 0).copy()


def numbered(total: Any, counts: Any, env: Any) -> tuple[Any, Any]:
    """Numbers from ``total`` on for each ``env`` that counts, and the new total."""
    if counts is True and isinstance(env, int):
        return total, total + 1
    if counts is True:
        return np.arange(total, total + len(env)), total + len(env)
    return total + (counts.cumsum(0) - 1 if len(counts) > 1 else 0 * counts), total + counts.sum()


def zeros(shape: tuple[int, ...], dtype: Any, device: torch.device | None) -> Array:
    """A NumPy array if there is no device. On the CPU, a page takes memory only once it is written."""
    if isinstance(dtype, torch.dtype):
        dtype = torch.empty(0, dtype=dtype).numpy().dtype
    if device is None:
        return np.zeros(shape, dtype)
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=torch.from_numpy(np.zeros(0, dtype)).dtype, device=device)


def find_device(key: str, name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"{key}: {name!r} is not available: {first_line(error)}") from error


def check_memory(what: str, needed: int, advice: str, device: torch.device | None = None) -> None:
    on_gpu = device is not None and device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else _free_memory()
    if needed > free:
        kind = "GPU memory" if on_gpu else "memory"
        raise MemoryError(
            f"{what} needs {needed / 1e9:.1f} GB of {kind}, but {free / 1e9:.1f} GB is free: {advice}"
        )


def _free_memory(root: Path = Path("/")) -> int:
    """The machine's, or what the control groups of a container or a Slurm job leave to this process."""
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            limit = Path(root, "sys/fs/cgroup", controller, *group.parts[1:])
            limit /= "memory.limit_in_bytes" if controller else "memory.max"
            with suppress(OSError, ValueError):  # most groups have no such file, or "max" in it
                free = min(free, int(limit.read_text()) - used)
    return max(free, 0)
