"""Observation storage that holds each frame once."""

from collections import deque
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves, with_leaves

Indices = NDArray[np.int64]


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    array = np.asarray(value)
    # Python's floats carry no chosen precision, so they take torch's.
    is_plain_float = array.dtype == np.float64 and not isinstance(value, np.generic)
    return torch.as_tensor(array, dtype=torch.get_default_dtype()).numpy() if is_plain_float else array


class Rows:
    """Rows of frames, in one tensor for each leaf of the observation."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.size = len(tensors[0])
        # On the CPU, NumPy indexes the same memory several times faster.
        self._arrays = [tensor.numpy() for tensor in tensors] if tensors[0].is_cpu else None

    def resized(self, size: int) -> "Rows":
        return Rows([tensor.new_empty((size, *tensor.shape[1:])) for tensor in self.tensors])

    def write(self, row: int, frame: list[NDArray[Any]]) -> None:
        if self._arrays is None:
            for tensor, leaf in zip(self.tensors, frame, strict=True):
                tensor[row] = torch.tensor(leaf)
        else:
            for array, leaf in zip(self._arrays, frame, strict=True):
                array[row] = leaf

    def read(self, rows: Indices) -> list[Any]:
        if self._arrays is None:
            return [tensor[rows.clip(0)] for tensor in self.tensors]
        return [array.take(rows, 0, mode="clip") for array in self._arrays]


class FrameStore:
    """Keeps the frame that each step led to in that step's slot, and episodes' first frames in a pool.

    A frame's address is its slot, or ``~row`` in the pool. ``previous[slot]`` is the address of the
    frame before, so a stack of any depth is a walk that can never leave its episode. The pool is a
    ring too, which grows only if episodes are short.
    """

    def __init__(
        self, example: Nest, slots: int, stack: int | None, device: torch.device, spare: int
    ) -> None:
        self.template = map_leaves(lambda _: 0, example)
        arrays = [as_array(leaf) for leaf in leaves(example)]
        self._layout = [(array.shape, array.dtype) for array in arrays]
        self._stack = stack
        if stack is not None and any(array.shape[:1] != (stack,) for array in arrays):
            shapes = [list(array.shape) for array in arrays]
            raise ValueError(f"frame_stack={stack} needs observations stacked on axis 0, got shape {shapes}")
        frames = [torch.tensor(leaf) for leaf in self._frame(arrays, -1)]
        _check_memory(slots * sum(frame.nbytes for frame in frames), slots * spare, device)
        self._ring = Rows([frame.to(device)[None] for frame in frames]).resized(slots)
        self._pool = self._ring.resized(max(16, stack or 1))
        self.previous = np.zeros(slots, np.int64)
        self._is_first = np.zeros(self._pool.size, bool)
        self._rows_used = 0
        self._openings: deque[tuple[int, int]] = deque()

    def check(self, name: str, observation: Nest) -> list[NDArray[Any]]:
        """Return the leaves in the stored dtypes, refusing what would not survive the cast."""
        is_plain = type(observation) is np.ndarray
        if is_plain and [(observation.shape, observation.dtype)] == self._layout:
            return [observation]
        if isinstance(observation, dict) and observation.keys() != getattr(self.template, "keys", set)():
            raise ValueError(f"{name} has the keys {sorted(observation)}, unlike the first observation")
        found = leaves(observation)
        if len(found) != len(self._layout):
            raise ValueError(
                f"{name} has {len(found)} parts, but the first observation had {len(self._layout)}"
            )
        for index, (shape, dtype) in enumerate(self._layout):
            array = found[index] = as_array(found[index])
            if array.shape != shape:
                raise ValueError(f"{name} has shape {list(array.shape)}, but the first had {list(shape)}")
            if array.dtype != dtype:
                found[index] = array.astype(dtype)
                if dtype.kind != "f" and not np.array_equal(found[index], array):
                    raise ValueError(f"{name} does not fit {dtype}, the dtype of the first observation")
        return found

    def check_shift(self, obs: list[NDArray[Any]], next_obs: list[NDArray[Any]]) -> None:
        if self._stack and any(
            a[1:].tobytes() != b[:-1].tobytes() for a, b in zip(obs, next_obs, strict=True)
        ):
            raise ValueError("with frame_stack, next_obs must be obs moved on by one frame")

    def open_episode(self, obs: list[NDArray[Any]], serial: int, oldest_needed: int) -> int:
        """Store an episode's first observation, and return the address of its newest frame."""
        frames = [self._frame(obs, index) for index in range(self._stack or 1)]
        # Padding repeats one frame, which a walk repeats by itself.
        while len(frames) > 1 and all(a.tobytes() == b.tobytes() for a, b in zip(*frames[:2], strict=True)):
            del frames[0]
        self._openings.append((serial, self._rows_used))
        while self._openings[0][0] < oldest_needed:
            self._openings.popleft()
        if self._rows_used + len(frames) - self._openings[0][1] > self._pool.size:
            self._resize_pool(2 * self._pool.size)
        for index, frame in enumerate(frames):
            row = self._rows_used % self._pool.size
            self._pool.write(row, frame)
            self._is_first[row] = index == 0
            self._rows_used += 1
        return ~(self._rows_used - 1)

    def write(self, slot: int, next_obs: list[NDArray[Any]], previous: int) -> None:
        self._ring.write(slot, self._frame(next_obs, -1))
        self.previous[slot] = previous

    def after(self, slots: Indices) -> Nest:
        """The observations that these steps led to."""
        return self._nest(self._ring.read(slots)) if self._stack is None else self._observations(slots)

    def before(self, slots: Indices) -> Nest:
        """The observations that these steps started from."""
        return self._observations(self.previous.take(slots))

    def state_dict(self, filled: int) -> dict[str, Any]:
        return {
            "example": self._nest(
                [torch.from_numpy(np.zeros(shape, dtype)) for shape, dtype in self._layout]
            ),
            "ring": [_head(tensor, filled) for tensor in self._ring.tensors],
            "previous": torch.from_numpy(self.previous[:filled]),
            "pool": [_head(tensor, self._rows_used) for tensor in self._pool.tensors],
            "is_first": torch.from_numpy(self._is_first),
            "rows_used": self._rows_used,
            "openings": torch.tensor(list(self._openings)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_first = state["is_first"].numpy().copy()
        self._pool = self._ring.resized(len(self._is_first))
        for held, saved in zip(
            self._ring.tensors + self._pool.tensors, state["ring"] + state["pool"], strict=True
        ):
            held[: len(saved)] = saved
        self.previous[: len(state["previous"])] = state["previous"].numpy()
        self._rows_used = state["rows_used"]
        self._openings = deque(map(tuple, state["openings"].tolist()))

    def _frame(self, arrays: list[NDArray[Any]], index: int) -> list[NDArray[Any]]:
        return arrays if self._stack is None else [array[index] for array in arrays]

    def _observations(self, addresses: Indices) -> Nest:
        if self._stack is not None:
            walk = [addresses]
            for _ in range(self._stack - 1):
                in_pool = walk[-1] + ~self._is_first[~walk[-1] % self._pool.size]
                walk.append(np.where(walk[-1] < 0, in_pool, self.previous.take(walk[-1], mode="clip")))
            addresses = np.stack(walk[::-1], -1)
        frames = self._ring.read(addresses)  # a pool address reads row 0, to be replaced below
        pooled = (addresses < 0).nonzero()
        if len(pooled[0]):
            for leaf, first in zip(
                frames, self._pool.read(~addresses[pooled] % self._pool.size), strict=True
            ):
                leaf[pooled] = first
        return self._nest(frames)

    def _nest(self, arrays: list[Any]) -> Nest:
        return arrays[0] if self.template == 0 else with_leaves(self.template, arrays)

    def _resize_pool(self, size: int) -> None:
        live = np.arange(self._openings[0][1], self._rows_used)
        pool, is_first = self._pool.resized(size), np.zeros(size, bool)
        for grown, old in zip(pool.tensors, self._pool.tensors, strict=True):
            grown[live % size] = old[live % len(old)]
        is_first[live % size] = self._is_first[live % self._pool.size]
        self._pool, self._is_first = pool, is_first


def _head(tensor: Tensor, rows: int) -> Tensor:
    """The first rows, in a form that ``torch.save`` writes without the unused rest of the storage."""
    return torch.from_numpy(tensor.numpy()[:rows]) if tensor.is_cpu else tensor[:rows].cpu()


def _check_memory(frame_bytes: int, host_bytes: int, device: torch.device) -> None:
    free = psutil.virtual_memory().available
    needs = [(frame_bytes + host_bytes, free, "memory")]
    if device.type == "cuda":
        needs = [
            (host_bytes, free, "memory"),
            (frame_bytes, torch.cuda.mem_get_info(device)[0], "GPU memory"),
        ]
    for needed, available, kind in needs:
        if needed > available:
            raise MemoryError(
                f"the replay buffer needs {needed / 1e9:.1f} GB of {kind}, but {available / 1e9:.1f} GB is "
                "free: lower its capacity, or store smaller observations"
            )
