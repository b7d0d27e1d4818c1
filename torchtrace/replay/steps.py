"""The ring of single steps, linked into episodes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchtrace._nest import Nest
from torchtrace.replay.frames import FrameStore, Indices

Columns = dict[str, NDArray[Any]]


class Transition(NamedTuple):
    obs: list[NDArray[Any]]
    next_obs: list[NDArray[Any]]
    record: dict[str, Any]
    ended: bool


class StepRing:
    """Steps of all environments in order of arrival. Step number s lives in slot ``s % slots``.

    ``following[slot]`` is the slot of the next step of the same episode, or the slot itself where
    none is stored. A window follows those links, so it cannot enter another episode or environment,
    or cross the write position.
    """

    def __init__(
        self,
        example: Nest,
        record: dict[str, Any],
        *,
        capacity: int,
        envs: int,
        stack: int | None,
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        # The oldest steps still need the frames before them. Successive steps of one environment
        # lie fewer than 2 · envs apart.
        self.slots = capacity + 2 * envs * (stack or 1)
        arrays = {name: np.asarray(value) for name, value in {**record, "following": np.int64(0)}.items()}
        spare = 8 + sum(array.nbytes for array in arrays.values())
        self.frames = FrameStore(example, self.slots, stack, device, spare)
        self.columns: Columns = {
            name: np.zeros((self.slots, *a.shape), a.dtype) for name, a in arrays.items()
        }
        self.added = 0
        self._last_slot = [0] * envs
        self._last_obs: list[list[bytes] | None] = [None] * envs
        self._ended = [True] * envs

    @property
    def oldest(self) -> int:
        return max(self.added - self.capacity, 0)

    def left_at_an_end(self, env: int, obs: list[NDArray[Any]]) -> bool:
        """Whether ``obs`` is the final observation of the episode that this environment just ended."""
        return self._ended[env] and self._last_obs[env] == [leaf.tobytes() for leaf in obs]

    def check(self, record: dict[str, Any]) -> None:
        for name in ("mu", "next_mask"):
            if (name in record) != (name in self.columns):
                raise ValueError(f"{name} must be given with every step or with none")
        if "next_mask" in record and record["next_mask"].shape != self.columns["next_mask"].shape[1:]:
            raise ValueError(f"next_mask has shape {list(record['next_mask'].shape)}, unlike the first mask")

    def append(self, env: int, transition: Transition | None) -> None:
        """Store an environment's step. None means that it took none, which ends its episode."""
        if transition is None:
            self._last_obs[env], self._ended[env] = None, True
            return
        obs, next_obs, record, ended = transition
        slot, columns = self.added % self.slots, self.columns
        if not self._ended[env] and self._last_obs[env] == [leaf.tobytes() for leaf in obs]:
            previous = self._last_slot[env]
            columns["following"][previous] = slot
        else:
            previous = self.frames.open_episode(obs, self.added, self.added - self.slots)
        self.frames.write(slot, next_obs, previous)
        for name, value in record.items():
            columns[name][slot] = value
        columns["following"][slot] = self._last_slot[env] = slot
        self._last_obs[env], self._ended[env] = [leaf.tobytes() for leaf in next_obs], ended
        self.added += 1

    def walk(self, starts: Indices, n: int | None) -> tuple[Indices, Indices]:
        """The slots of each window's steps, and of the step after each, both ``[B, n]``."""
        following = self.columns["following"]
        hops = [starts]
        while n is None or len(hops) < n:
            hop = following.take(hops[-1])
            if n is None and hop.tobytes() == hops[-1].tobytes():
                break
            hops.append(hop)
        steps = np.array(hops).T.copy()
        return steps, following.take(steps)

    def state_dict(self) -> dict[str, Any]:
        filled = min(self.added, self.slots)
        return {
            "frames": self.frames.state_dict(filled),
            "columns": {name: torch.from_numpy(column[:filled]) for name, column in self.columns.items()},
            "added": self.added,
            "last_slot": list(self._last_slot),
            "last_obs": [obs and [leaf.hex() for leaf in obs] for obs in self._last_obs],
            "ended": list(self._ended),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames.load_state_dict(state["frames"])
        for name, saved in state["columns"].items():
            self.columns[name][: len(saved)] = saved.numpy()
        self.added, self._last_slot, self._ended = (
            state["added"],
            list(state["last_slot"]),
            list(state["ended"]),
        )
        self._last_obs = [obs and [bytes.fromhex(leaf) for leaf in obs] for obs in state["last_obs"]]
