"""The ring of single steps, linked into episodes: its state, and functions that store and gather.

They take NumPy arrays or tensors alike, so the same code serves the buffer and a compiled step.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchtrace._arrays import Array, check_memory, numbered, put, stack, take, where, zeros
from torchtrace._nest import Nest, leaves, map_leaves, with_leaves
from torchtrace.replay.spares import Spares

# Growing changes a shape, and so compiles a step again. Room that is never used costs no memory.
_BYTES_OF_OPENINGS = 64 << 20
_LONGEST_WALK = 8


class Ring(NamedTuple):
    """Step number s is in slot ``s % slots``. Each array has a spare last row, for writes that do not count.

    A frame's address is the slot of the step that led to it, or ``~k`` for frame k of all the openings.
    """

    frames: tuple[Array, ...]
    """For each leaf of the observation, the frame that each step led to."""
    columns: dict[str, Array]
    """``action``, ``reward`` and ``terminated``, and perhaps ``mu``, ``next_mask`` and ``extras``."""
    previous: Array
    """The address of the frame before, so a stack is a walk that can never leave its episode."""
    following: Array
    """The slot of the episode's next step, or the slot itself where none is stored."""
    openings: tuple[Array, ...]
    """Episodes' first observations: a ring too, which grows only if episodes are short."""
    expiries: Array
    """How many steps will have been added when each opening is no longer needed."""
    latest: Array
    """For each environment, the address of its newest frame."""
    added: Any
    opened: Any

    def trimmed(self) -> "Ring":
        def head(arrays: Nest, rows: Any) -> Nest:
            return map_leaves(lambda array: array[: int(rows)], arrays)

        return Ring._make((*head(self[:4], self.added), *head(self[4:6], self.opened), *self[6:]))


class Storage:
    """The fixed facts of a ring.

    Args:
        example: one observation, as NumPy arrays.
        depth: how many frames it stacks on its first axis, each of which is stored once.
    """

    def __init__(self, example: Nest, capacity: int, envs: int, depth: int | None) -> None:
        self.template = map_leaves(lambda _: 0, example)
        self.layout = [(leaf.shape, leaf.dtype) for leaf in leaves(example)]
        self.capacity, self.envs, self.depth = capacity, envs, depth
        if depth is not None and any(shape[:1] != (depth,) for shape, _ in self.layout):
            shapes = [list(shape) for shape, _ in self.layout]
            raise ValueError(f"frame_stack={depth} needs observations stacked on axis 0, got shape {shapes}")
        # The oldest steps still need the frames before them. Successive steps of one environment
        # lie fewer than 2 · envs apart.
        self.slots = capacity + 2 * envs * (depth or 1)
        self._bytes = sum(leaf.nbytes for leaf in leaves(example))
        roomy = max(_BYTES_OF_OPENINGS // max(self._bytes, 1), self.slots // 64)
        self._usual_openings = min(roomy, self.slots) + 4 * envs
        self._spares = Spares()

    def init(
        self, record: dict[str, Any], device: torch.device | None, frames_on: torch.device | None
    ) -> Ring:
        """``record`` is one step's columns, as NumPy arrays. With no device, the arrays are NumPy's."""
        rows, advice = self.slots + 1, "lower its capacity, or store smaller observations"
        frame_bytes = self._bytes // (self.depth or 1)
        others = 16 + sum(value.nbytes for value in leaves(record))
        check_memory("the replay buffer", rows * (frame_bytes + others), advice, frames_on)

        def counts(*shape: int) -> Array:
            return zeros(shape, np.int64, device)

        return Ring(
            tuple(
                zeros((rows, *shape[bool(self.depth) :]), dtype, frames_on) for shape, dtype in self.layout
            ),
            map_leaves(lambda value: zeros((rows, *value.shape), value.dtype, device), record),
            counts(rows),
            counts(rows),
            tuple(
                zeros((self._usual_openings + 1, *shape), dtype, frames_on) for shape, dtype in self.layout
            ),
            counts(self._usual_openings + 1),
            counts(self.envs),
            *((0, 0) if device is None else (counts(), counts())),
        )

    def begin(self, ring: Ring, env: Any, obs: list[Array], first: Any) -> Ring:
        """Start an episode where ``first``. ``env`` is one index, or an array of them to match the rest."""
        number, opened = numbered(ring.opened, first, env)
        rows = len(ring.expiries) - 1
        row, newest = where(first, number % rows, rows), self._newest_frame(number)
        return ring._replace(
            openings=tuple([put(held, row, leaf) for held, leaf in zip(ring.openings, obs, strict=True)]),
            expiries=put(ring.expiries, row, ring.added + self.slots + 2 * self.envs),
            latest=put(ring.latest, env, where(first, newest, ring.latest[env])),
            opened=opened,
        )

    def append(
        self, ring: Ring, env: Any, next_obs: list[Array], record: dict[str, Any], active: Any
    ) -> Ring:
        """Add a step to the episode of each ``env`` that is ``active``."""
        frames, columns, previous, following, openings, expiries, latest, added, opened = ring
        number, added = numbered(added, active, env)
        slot, before = where(active, number % self.slots, self.slots), latest[env]
        if self.depth:
            next_obs = [leaf[-1] if isinstance(env, int) else leaf[:, -1] for leaf in next_obs]
        following = put(following, where(active & (before >= 0), before, self.slots), slot)
        return Ring(
            tuple([put(held, slot, leaf) for held, leaf in zip(frames, next_obs, strict=True)]),
            {name: put(column, slot, record[name]) for name, column in columns.items()},
            put(previous, slot, before),
            put(following, slot, slot),
            openings,
            expiries,
            put(latest, env, where(active, slot, before)),
            added,
            opened,
        )

    def extend(
        self, ring: Ring, obs: list[Array], next_obs: list[Array], record: dict[str, Any], first: Array
    ) -> Ring:
        """Add up to ``capacity`` successive steps of environment 0, from NumPy arrays."""
        numbers, starts = ring.added + np.arange(len(first)), first.nonzero()[0]
        ring, slots = ring._replace(added=ring.added + len(first)), numbers % self.slots
        while len(starts) and (len(starts) >= len(ring.expiries) or self.is_crowded(ring, len(starts))):
            ring = self.grown(ring)
        serials = ring.opened + np.arange(len(starts))
        rows = serials % (len(ring.expiries) - 1)
        put(ring.openings, rows, tuple(leaf[starts] for leaf in obs))
        ring.expiries[rows] = numbers[starts] + self.slots + 2 * self.envs
        before = np.concatenate([ring.latest[:1], slots[:-1]])
        before[starts] = self._newest_frame(serials)
        put(ring.frames, slots, tuple(leaf[:, -1] if self.depth else leaf for leaf in next_obs))
        put(ring.columns, slots, record)
        ring.previous[slots], ring.following[slots], ring.latest[0] = before, slots, slots[-1]
        ring.following[before[~first]] = slots[~first]
        return ring._replace(opened=ring.opened + len(starts))

    def is_crowded(self, ring: Ring, count: int | None = None) -> Any:
        """Whether so many more openings, or one for each environment, would overwrite one that is needed."""
        last = ring.opened + (count or self.envs) - 1
        return take(ring.expiries, last % (len(ring.expiries) - 1)) > ring.added

    def grown(self, ring: Ring) -> Ring:
        rows = len(ring.expiries) - 1
        more = min(max(4 * rows, self._usual_openings), rows + self.slots + 4 * self.envs)
        check_memory("the replay buffer's first frames", rows * self._bytes, "lower its capacity")
        live = np.arange(max(int(ring.opened) - rows, 0), int(ring.opened))

        def moved(old: Array) -> Array:
            new = zeros((more + 1, *old.shape[1:]), old.dtype, old.device if torch.is_tensor(old) else None)
            new[live % more] = old[live % rows]
            return new

        return ring._replace(openings=tuple(map(moved, ring.openings)), expiries=moved(ring.expiries))

    def windows(
        self, ring: Ring, numbers: Array, n: int | None, *, last_only: bool = False
    ) -> dict[str, Any]:
        """The fields of a ``Batch`` for the windows that start at these steps.

        A window follows the links, so it cannot enter another episode or cross the write position.
        """
        starts, columns = numbers % self.slots, ring.columns
        steps = self._walk(ring, starts, n)
        next_steps, terminated = take(ring.following, steps), take(columns["terminated"], steps)
        return dict(
            obs=self._observations(ring, take(ring.previous, starts)),
            action=take(columns["action"], starts),
            indices=numbers,
            reward=take(columns["reward"], steps),
            terminated=terminated,
            truncated=(steps == next_steps) & ~terminated,
            next_obs=self._observations(ring, steps[:, -1:] if last_only else steps, are_slots=True),
            next_action=take(columns["action"], next_steps),
            next_mu=take(columns["mu"], next_steps) if "mu" in columns else None,
            next_mask=take(columns["next_mask"], steps) if "next_mask" in columns else None,
            extras=take(columns["extras"], starts) if "extras" in columns else None,
        )

    def history(self, ring: Ring, numbers: Array, length: int) -> dict[str, Any]:
        """The fields of a ``History``: the earlier steps, as far as their episodes and the ring reach."""
        oldest, walk, is_real = ring.added - self.capacity, [numbers], []
        for _ in range(length):
            before = take(ring.previous, walk[-1] % self.slots)
            earlier = walk[-1] - (walk[-1] - before) % self.slots
            is_real.append((before >= 0) & (earlier >= oldest))
            walk.append(where(is_real[-1], earlier, walk[-1]))
        slots = stack(walk[:0:-1]) % self.slots
        own = {name: take(ring.columns.get(name), slots) for name in ("action", "reward", "extras")}
        return own | {
            "obs": self._observations(ring, take(ring.previous, slots)),
            "valid": stack(is_real[::-1]),
        }

    def _newest_frame(self, opening: Any) -> Any:
        return ~((opening + 1) * (self.depth or 1) - 1)

    def _walk(self, ring: Ring, starts: Array, n: int | None) -> Array:
        """The slots of each window's steps, ``[B, n]``. A window that ends early repeats its last."""
        if self.envs == 1 and isinstance(starts, torch.Tensor) and n and n > _LONGEST_WALK:
            # One environment's steps lie side by side, so a compiled step need not spell out each hop.
            offsets = torch.arange(n, device=starts.device)
            slots = (starts[:, None] + offsets) % self.slots
            last = torch.where(take(ring.following, slots) == slots, offsets, n).amin(1, keepdim=True)
            return (starts[:, None] + offsets.minimum(last)) % self.slots
        if n is None and isinstance(starts, torch.Tensor) and starts.is_cpu:  # NumPy hops ten times as fast
            return torch.from_numpy(
                self._walk(ring._replace(following=ring.following.numpy()), starts.numpy(), n)
            )
        hops = [starts]
        while len(hops) != n:
            hop = take(ring.following, hops[-1])
            if n is None and (hop == hops[-1]).all():
                break
            hops.append(hop)
        return stack(hops)

    def _observations(self, ring: Ring, addresses: Array, *, are_slots: bool = False) -> Nest:
        if self.depth:
            walk = [addresses]
            while len(walk) < self.depth:
                walk.append(where(walk[-1] < 0, walk[-1] + 1, take(ring.previous, _slots(walk[-1]))))
            addresses = stack(walk[::-1])
        if are_slots and not self.depth:
            parts = [self._spares.take(frames, addresses) for frames in ring.frames]
        else:
            count = (len(ring.expiries) - 1) * (self.depth or 1)
            parts = [
                _frames_at(addresses, *pair, count, self._spares)
                for pair in zip(ring.frames, ring.openings, strict=True)
            ]
        return parts[0] if self.template == 0 else with_leaves(self.template, parts)


def _slots(addresses: Array) -> Array:
    return addresses * (addresses >= 0)


def _frames_at(addresses: Array, frames: Array, openings: Array, count: int, spares: Spares) -> Array:
    shape, openings = frames.shape[1:], openings.reshape(-1, *frames.shape[1:])
    if isinstance(addresses, np.ndarray):
        # Few are first frames, so only those are read twice.
        found, first = spares.take(frames, _slots(addresses)), (addresses < 0).nonzero()
        if len(first[0]):
            found[first] = take(openings, ~addresses[first] % count)
        return found
    # Inductor chooses between words ten times as fast as between bytes.
    word = torch.int32 if frames.dtype == torch.uint8 and shape.numel() % 4 == 0 else frames.dtype
    later = take(frames.view(len(frames), -1).view(word), _slots(addresses))
    first = take(openings.view(len(openings), -1).view(word), _slots(~addresses) % count)
    found = torch.where((addresses < 0).to(later.device)[..., None], first, later)
    return found.view(frames.dtype).view(addresses.shape + shape)
