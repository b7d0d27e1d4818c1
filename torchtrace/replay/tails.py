"""Tells whether the steps that are handed to the buffer go on with their environments' episodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchtrace.replay.intake import holds

# Resets without a flag come now and then. So many in a row mean that the observations are being changed.
MOST_BREAKS = 8
# Up to this many bytes, comparing copies is quicker than starting NumPy.
_SMALL = 1 << 14

Leaves = list[NDArray[Any]]


class Tails:
    """How each environment's last step ended. ``env`` is 0 for a single step, and a slice for a batch."""

    def __init__(self, layout: list[tuple[tuple[int, ...], np.dtype[Any]]], envs: int) -> None:
        self.next_obs = [np.zeros((envs, *shape), dtype) for shape, dtype in layout]
        self.is_open = np.zeros(envs, bool)
        self.has_ended = np.zeros(envs, bool)
        """Neither holds before an environment's first step, or after one that it sat out."""
        self.breaks = np.zeros(envs, np.int64)
        """How many steps in a row have not joined up, though no episode had ended."""

    def joins(self, env: Any, obs: Leaves) -> Any:
        """Whether ``obs`` is the last ``next_obs``."""
        same: Any = True
        for held, leaf in zip(self.next_obs, obs, strict=True):
            if not (isinstance(env, int) or leaf.nbytes <= _SMALL) or held[env].tobytes() != leaf.tobytes():
                same = False if isinstance(env, int) else same & rows_equal(held, leaf)
        return same

    def note(self, env: Any, next_obs: Leaves, ended: Any, active: Any, breaks: Any) -> None:
        for held, leaf in zip(self.next_obs, next_obs, strict=True):
            held[env] = leaf
        self.has_ended[env] = has_ended = ended & active
        self.is_open[env], self.breaks[env] = active != has_ended, breaks

    def state_dict(self) -> list[tuple[Any, ...]]:
        is_known = self.is_open | self.has_ended
        return [
            ([held[env].tobytes().hex() for held in self.next_obs] if known else None, not is_open, breaks)
            for env, (known, is_open, breaks) in enumerate(
                zip(is_known, self.is_open, self.breaks.tolist(), strict=True)
            )
        ]

    def load_state_dict(self, state: list[tuple[Any, ...]]) -> None:
        for env, (obs, ended, breaks) in enumerate(state):
            if obs is not None:
                pairs = zip(self.next_obs, obs, strict=True)
                leaves = [
                    np.frombuffer(bytes.fromhex(data), held.dtype).reshape(held.shape[1:])
                    for held, data in pairs
                ]
                self.note(env, leaves, ended, True, breaks)


def rows_equal(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Bit for bit, so that a NaN equals itself."""
    left, right = (array.reshape(len(array), -1 if array.size else 0) for array in (left, right))
    if left.strides[1] != left.itemsize or right.strides[1] != right.itemsize:
        left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    word = np.uint64 if left.shape[1] * left.itemsize % 8 == 0 else np.uint8
    return (left.view(word) == right.view(word)).all(1)


def check_breaks(breaks: Any) -> None:
    if not holds(breaks < MOST_BREAKS):
        raise ValueError(
            f"for {MOST_BREAKS} steps in a row, obs has not been the last next_obs, so every window is cut "
            "to one step. Store observations before any running normaliser, or pass first= to say where "
            "episodes start."
        )


def check_shift(obs: Leaves, next_obs: Leaves, *, is_batch: bool) -> None:
    for before, after in zip(obs, next_obs, strict=True):
        if not is_batch:
            before, after = before[None], after[None]
        if not holds(rows_equal(before[:, 1:], after[:, :-1])):
            raise ValueError("with frame_stack, next_obs must be obs moved on by one frame")
