"""Replay buffers in format 1, whose first observations were kept frame by frame, without their padding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchtrace._nest import leaves


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    contents, old = None, saved["ring"]
    if old is not None:
        priorities = saved["priorities"]
        contents = {
            "example": old["frames"]["example"],
            "ring": OldRing(saved).upgraded(),
            "tails": [(obs, ended, 0) for obs, ended in zip(old["last_obs"], old["ended"], strict=True)],
            "priorities": priorities and priority_tree(priorities["masses"]),
            "admitted": priorities["known"] if priorities else 0,
        }
    return {"settings": saved["settings"], "generator": saved["generator"], "contents": contents}


def priority_tree(masses: Tensor) -> dict[str, Any]:
    def padded(level: Tensor) -> Tensor:
        return pad(level, (0, -len(level) % 32))

    sums = [pad(masses, (0, 1))]
    maxima = sums.copy()
    while len(sums[-1]) > 1:
        sums.append(padded(sums[-1]).view(-1, 32).sum(1))
        maxima.append(padded(maxima[-1]).view(-1, 32).amax(1))
    return {"sums": tuple(map(padded, sums)), "maxima": tuple(map(padded, maxima[1:]))}


class OldRing:
    def __init__(self, buffer: dict[str, Any]) -> None:
        settings, self._ring = buffer["settings"], buffer["ring"]
        self._frames, self.columns = self._ring["frames"], self._ring["columns"]
        self.envs, self._stack = settings["num_envs"] or 1, settings["frame_stack"]
        self.slots = settings["capacity"] + 2 * self.envs * (self._stack or 1)
        self.previous: list[int] = self._frames["previous"].tolist()
        self._is_first: list[bool] = self._frames["is_first"].tolist()

    def observation(self, address: int) -> list[Tensor]:
        """The leaves of the observation whose newest frame is in this slot, or the pool's ``~address``."""
        walk, size = [address], len(self._is_first)
        while len(walk) < (self._stack or 1):
            last = walk[0]
            walk.insert(0, self.previous[last] if last >= 0 else last + (not self._is_first[~last % size]))
        return [
            torch.stack([ring[at] if at >= 0 else pool[~at % size] for at in walk])[
                slice(None) if self._stack else 0
            ]
            for ring, pool in zip(self._frames["ring"], self._frames["pool"], strict=True)
        ]

    def upgraded(self, current_obs: Any = None) -> dict[str, Any]:
        """An agent's ring also opens an episode at ``current_obs`` wherever none is open."""
        added, depth, previous = self._ring["added"], self._stack or 1, self.previous.copy()
        latest, openings = list(self._ring["last_slot"]), []
        for slot in (number % self.slots for number in range(max(added - self.slots, 0), added)):
            if previous[slot] < 0:
                openings.append(self.observation(previous[slot]))
                previous[slot] = -len(openings) * depth
        for env in range(self.envs):
            if current_obs is not None and self._ring["ended"][env]:
                openings.append([leaf[env] for leaf in leaves(current_obs)])
                latest[env] = -len(openings) * depth
        # Every row counts as needed, so the openings grow to their usual room before the next is stored.
        rows, examples = len(openings) + self.envs + 1, leaves(self._frames["example"])

        def by_slot(head: Tensor) -> dict[str, Any]:
            return {"rows": self.slots + 1, "head": head}

        def count(number: int) -> Any:
            return number if current_obs is None else torch.tensor(number)

        stacked = [torch.stack([*(obs[k] for obs in openings), blank]) for k, blank in enumerate(examples)]
        return {
            "frames": tuple(map(by_slot, self._frames["ring"])),
            "columns": {
                name: by_slot(column) for name, column in self.columns.items() if name != "following"
            },
            "previous": by_slot(torch.tensor(previous)),
            "following": by_slot(self.columns["following"]),
            "openings": tuple({"rows": rows, "head": head} for head in stacked),
            "expiries": torch.full((rows,), added + self.slots + 2 * self.envs),
            "latest": torch.tensor(latest),
            "added": count(added),
            "opened": count(len(openings)),
        }
