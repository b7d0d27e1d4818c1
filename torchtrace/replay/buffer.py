"""A replay buffer of single steps that is sampled as n-step windows."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from torchtrace import migrations
from torchtrace._arrays import take
from torchtrace._checks import as_count, as_horizon, check_range
from torchtrace._nest import Nest, map_leaves, with_leaves
from torchtrace._saving import from_plain, to_plain
from torchtrace.policies import find_mask
from torchtrace.replay import intake, tails
from torchtrace.replay.batch import Batch, History
from torchtrace.replay.intake import Lead, Record, as_array, holds
from torchtrace.replay.priorities import Priorities
from torchtrace.replay.ring import Ring, Storage

AutoresetMode = Literal["next_step", "same_step", "disabled"]

_SMALLEST_PRIORITY = 1e-12
_CPU, _tensor = torch.device("cpu"), torch.from_numpy


class NStepReplayBuffer:
    """Stores each step and observation once, and gathers windows of ``n`` steps when sampled.

    Targets therefore use today's network and policy. A window ends like a time limit where no next
    action is stored, and where an episode was reset without a flag (``obs`` is not the last
    ``next_obs``). Observations, actions and extras may be arrays, numbers, or dicts and tuples of them.

    Args:
        capacity: how many steps to keep, over all environments.
        n: the window length; None for the whole rest of the episode.
        num_envs: take a batch of this many steps in each ``add``, as a vector env gives them.
        autoreset_mode: the vector env's (``envs.metadata["autoreset_mode"]``). Use "disabled" if
            each step that you add is a real one, with the final observation as its ``next_obs``.
        frame_stack: observations are stacks of this many frames on axis 0; store each frame once.
        priority_exponent: sample in proportion to priority to this power, instead of uniformly.
        device: where the observations are kept and batches are returned.
    """

    def __init__(
        self,
        capacity: int,
        n: int | None = 1,
        gamma: float = 0.99,
        seed: int | None = None,
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | Any = "next_step",
        frame_stack: int | None = None,
        priority_exponent: float | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        check_range("gamma", gamma)
        self.capacity, self.n, self.gamma = as_count("capacity", capacity), as_horizon(n), float(gamma)
        self.num_envs = None if num_envs is None else as_count("num_envs", num_envs)
        self.frame_stack = None if frame_stack is None else as_count("frame_stack", frame_stack)
        self.autoreset_mode = getattr(autoreset_mode, "name", autoreset_mode).lower()
        if self.autoreset_mode not in ("next_step", "same_step", "disabled"):
            raise ValueError(
                f"autoreset_mode must be next_step, same_step or disabled, got {autoreset_mode!r}"
            )
        self.device = torch.device(device)
        self._generator = np.random.default_rng(seed)
        self._ring: Ring | None = None
        self._priorities: Priorities | None = None
        if priority_exponent is not None:
            check_range("priority_exponent", priority_exponent)
        self.priority_exponent = None if priority_exponent is None else float(priority_exponent)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def added(self) -> int:
        """How many steps have ever been stored."""
        return 0 if self._ring is None else self._ring.added

    def add(
        self,
        obs: Nest,
        action: Any,
        reward: Any,
        next_obs: Nest,
        terminated: Any,
        truncated: Any,
        mu: Any = None,
        *,
        next_mask: Any = None,
        info: dict[str, Any] | None = None,
        active: Any = True,
        first: Any = None,
        extras: Nest = None,
    ) -> None:
        """Store a step, or one for each environment. If it raises, nothing is stored.

        Args:
            action: an index into the network's outputs, or a continuous action of any shape.
            reward: a number, or a vector of them.
            mu: the probability, or the density, with which ``action`` was chosen. Ratios need it.
            next_mask: the actions allowed at ``next_obs``. Found by itself under "action_mask" in
                ``next_obs`` or ``info``.
            info: the step's info. With same-step autoreset it holds the final observations.
            active: false for an environment that took no step; its open episode ends there.
            first: whether ``obs`` starts an episode. By default it does unless it equals the last
                ``next_obs``. If you say that it does not, that ``next_obs`` stands for it.
            extras: anything of your own, which comes back for each window's first step.
        """
        lead: Lead = () if self.num_envs is None else (self.num_envs,)
        terminated = intake.flags("terminated", terminated, lead)
        ended = terminated | intake.flags("truncated", truncated, lead)
        mask = find_mask(next_obs, info) if next_mask is None else next_mask
        if lead and np.count_nonzero(ended):
            if info is not None and "final_obs" in info:
                next_obs, found = intake.with_final_observations(
                    next_obs, mask if next_mask is None else None, ended, info
                )
                mask = found if next_mask is None else next_mask
            elif self.autoreset_mode == "same_step":
                raise ValueError(
                    "with same-step autoreset the final observations are in info: pass info= to add"
                )
        record = intake.make_record(action, reward, terminated, mu, mask, extras, lead)
        ring, obs, next_obs = self._observations(obs, next_obs, record, lead)

        env: Any = slice(None) if lead else 0
        active = True if active is True else intake.flags("active", active, lead)
        joins = (
            self._tails.joins(env, obs)
            if first is None
            else np.logical_not(intake.flags("first", first, lead))
        )
        if lead and self.autoreset_mode == "next_step" and np.count_nonzero(self._tails.has_ended):
            active = active & ~self._resets(joins & self._tails.has_ended & active, ended, record["reward"])
        is_open, breaks = self._tails.is_open[env], 0
        goes_on = is_open & joins
        if first is None and self.n != 1 and not holds(goes_on):
            breaks = (
                np.where(is_open, (self._tails.breaks[env] + 1) * ~goes_on, self._tails.breaks[env]) * active
            )
            tails.check_breaks(breaks)
        if holds(active):
            self._store(ring, self._envs if lead else 0, obs, next_obs, record, goes_on)
        elif lead and np.count_nonzero(active):
            rows = active.nonzero()[0]
            some = [[leaf[rows] for leaf in part] for part in (obs, next_obs)]
            self._store(ring, rows, some[0], some[1], take(record, rows), goes_on[rows])
        self._tails.note(env, next_obs, ended, active, breaks)

    def extend(
        self,
        obs: Nest,
        action: Any,
        reward: Any,
        next_obs: Nest,
        terminated: Any,
        truncated: Any,
        mu: Any = None,
        *,
        next_mask: Any = None,
        first: Any = None,
        extras: Nest = None,
    ) -> None:
        """Store logged steps, ``[T, ...]`` in time order, as T calls of ``add`` would.

        They may hold many episodes. With ``num_envs``, they are one stream apart from the environments',
        whose open episodes end here.
        """
        lead = (len(as_array(reward)),)
        if lead == (0,):
            return
        terminated = intake.flags("terminated", terminated, lead)
        ended = terminated | intake.flags("truncated", truncated, lead)
        mask = find_mask(next_obs, None) if next_mask is None else next_mask
        record = intake.make_record(action, reward, terminated, mu, mask, extras, lead)
        ring, obs, next_obs = self._observations(obs, next_obs, record, lead)
        self._check(ring, obs, next_obs, record, lead)

        is_open = np.concatenate([self._tails.is_open[:1] & (self.num_envs is None), ~ended[:-1]])
        if first is None:
            later = [tails.rows_equal(a[1:], b[:-1]) for a, b in zip(obs, next_obs, strict=True)]
            joins = np.concatenate([[self._tails.joins(0, [leaf[0] for leaf in obs])], np.all(later, 0)])
            if self.n != 1:
                tails.check_breaks(
                    np.convolve(np.append(~joins[is_open], False), np.ones(tails.MOST_BREAKS, int))
                )
        else:
            joins = ~intake.flags("first", first, lead)
        # Of more than the buffer holds, only the last are kept.
        skipped = max(lead[0] - self.capacity, 0)
        starts = ~(is_open & joins)[skipped:]
        starts[0] |= skipped > 0
        some = [[leaf[skipped:] for leaf in part] for part in (obs, next_obs)]
        kept = map_leaves(lambda column: column[skipped:], record)
        self._ring = self._storage.extend(
            ring._replace(added=ring.added + skipped), some[0], some[1], kept, starts
        )
        self._tails: tails.Tails = tails.Tails(self._storage.layout, self._storage.envs)
        self._tails.note(0, [leaf[-1] for leaf in next_obs], ended[-1], self.num_envs is None, 0)

    def sample(
        self, batch_size: int, *, weight_exponent: float = 1.0, history: int = 0, last_only: bool = False
    ) -> Batch:
        """Draw windows, with replacement. Every stored step can start one.

        Args:
            weight_exponent: with priorities, ``batch.weights`` is probability to the power of minus this,
                scaled so that the batch's largest is 1.
            history: also give this many steps from before each window, as ``batch.history``.
            last_only: gather only each window's last ``next_obs``, which is all that ``n_step`` needs.
        """
        ring, count = self._filled_ring(), as_count("batch_size", batch_size)
        oldest = ring.added - len(self)
        if self._priorities is None:
            # Quicker than Generator.integers, with a bias below 2⁻⁵³ · capacity.
            numbers = oldest + (self._generator.random(count) * len(self)).astype(np.int64)
            return self._gather(ring, numbers, None, history, last_only)
        check_range("weight_exponent", weight_exponent)
        priorities = self._admit_new_steps(self._priorities)
        draws = self._generator.random((priorities.depth, count, 1))
        numbers, weights = priorities.sample(draws, oldest, self.capacity, weight_exponent)
        return self._gather(ring, numbers, weights, history, last_only)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of ``batch.indices`` to the sizes of these numbers, such as TD errors.

        New steps start at the highest priority. A step that has since been overwritten is passed over.
        """
        added, steps = self._filled_ring().added, as_array(indices).ravel()
        sizes = as_array(priorities).astype(np.float64).ravel()
        if self._priorities is None:
            raise ValueError("this buffer samples uniformly: build it with priority_exponent=")
        if len(sizes) != len(steps) or not np.isfinite(sizes).all():
            raise ValueError(f"priorities must be {len(steps)} finite numbers, one for each index")
        if ((steps < 0) | (steps >= added)).any():
            raise IndexError("indices must come from a batch of this buffer")
        live = steps >= added - self.capacity
        masses = np.maximum(np.abs(sizes[live]), _SMALLEST_PRIORITY) ** self.priority_exponent
        self._admit_new_steps(self._priorities).with_masses(steps[live] % self.capacity, masses)

    def windows(self, indices: ArrayLike, *, history: int = 0) -> Batch:
        """The windows that start at the given steps, which are numbered from 0 as they arrive."""
        ring, numbers = self._filled_ring(), np.array(as_array(indices), np.int64, ndmin=1)
        oldest = ring.added - len(self)
        if numbers.min() < oldest or numbers.max() >= ring.added:
            raise IndexError(f"only steps {oldest} to {ring.added - 1} are in the buffer")
        return self._gather(ring, numbers, None, history, last_only=False)

    def state_dict(self) -> dict[str, Any]:
        """The contents and the generator. As with a module, the tensors share the buffer's memory."""
        contents = None
        if self.added:
            example = [torch.from_numpy(np.zeros(*leaf)) for leaf in self._storage.layout]
            contents = {
                "example": with_leaves(self._storage.template, example),
                "ring": to_plain(self._ring),
                "tails": self._tails.state_dict(),
                "priorities": to_plain(self._priorities),
                "admitted": self._admitted,
            }
        generator = self._generator.bit_generator.state
        return {
            "format": migrations.FORMAT,
            "settings": self._settings(),
            "generator": generator,
            "contents": contents,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrations.buffer_state(state)
        if state["settings"] != self._settings():
            raise ValueError(f"the saved buffer has {state['settings']}, but this one has {self._settings()}")
        self._ring, self._generator.bit_generator.state = None, state["generator"]
        if saved := state["contents"]:
            empty = self._set_up(saved["example"], _first_row(saved["ring"]["columns"]))
            self._ring = from_plain(empty, saved["ring"], None)
            self._priorities = from_plain(self._priorities, saved["priorities"], None)
            self._tails.load_state_dict(saved["tails"])
            self._admitted = saved["admitted"]

    def _settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("capacity", "num_envs", "frame_stack", "priority_exponent")
        }

    def _filled_ring(self) -> Ring:
        if self._ring is None or not self._ring.added:
            raise ValueError("the buffer is empty: add a step before sampling")
        return self._ring

    def _set_up(self, obs: Nest, record: Record) -> Ring:
        """The first step settles the shapes."""
        envs, frames_on = self.num_envs or 1, None if self.device.type == "cpu" else self.device
        self._storage = Storage(map_leaves(as_array, obs), self.capacity, envs, self.frame_stack)
        ring = self._storage.init(map_leaves(np.asarray, record), None, frames_on)
        self._tails = tails.Tails(self._storage.layout, envs)
        self._envs, self._admitted = np.arange(envs), 0
        is_uniform = self.priority_exponent is None
        self._priorities = None if is_uniform else Priorities.empty(self.capacity, np.float64, None)
        return ring

    def _observations(self, obs: Nest, next_obs: Nest, record: Record, lead: Lead) -> tuple[Ring, Any, Any]:
        """The ring, and the checked leaves of both. Until a step is stored, nothing is settled."""
        ring = self._ring
        if ring is None:
            ring = self._set_up(intake.first_row("obs", obs, lead), take(record, 0) if lead else record)
        check = intake.checked_leaves
        return ring, check("obs", obs, self._storage, lead), check("next_obs", next_obs, self._storage, lead)

    def _resets(self, follows_an_end: Any, ended: Any, reward: Any) -> Any:
        if np.count_nonzero(ended[follows_an_end]) or np.count_nonzero(reward[follows_an_end]):
            raise ValueError(
                "after an episode's end, a vector env in next-step mode only resets, but this step has a "
                "reward or a flag: pass autoreset_mode='same_step' or 'disabled' to the buffer"
            )
        return follows_an_end

    def _check(self, ring: Ring, obs: list[Any], next_obs: list[Any], record: Record, lead: Lead) -> None:
        intake.check_record(record, ring.columns, lead)
        if self.frame_stack:
            tails.check_shift(obs, next_obs, is_batch=bool(lead))

    def _store(
        self, ring: Ring, env: Any, obs: list[Any], next_obs: list[Any], record: Record, goes_on: Any
    ) -> None:
        """``env`` is 0 for a single step, and otherwise has an index for each row."""
        is_single, storage = isinstance(env, int), self._storage
        self._check(ring, obs, next_obs, record, () if is_single else env.shape)
        if not holds(goes_on):
            rows = ... if is_single else ~goes_on
            ring = storage.grown(ring) if storage.is_crowded(ring) else ring
            ring = storage.begin(ring, 0 if is_single else env[rows], [leaf[rows] for leaf in obs], True)
        self._ring = storage.append(ring, env, next_obs, record, True)

    def _admit_new_steps(self, priorities: Priorities) -> Priorities:
        """Give the steps added since the last call the highest priority, so that ``add`` need do nothing."""
        if self.added > self._admitted:
            steps = np.arange(max(self._admitted, self.added - self.capacity), self.added)
            priorities.with_masses(steps % self.capacity, priorities.highest)
            self._admitted = self.added
        return priorities

    def _gather(
        self, ring: Ring, numbers: NDArray[Any], weights: Any, history: int, last_only: bool
    ) -> Batch:
        fields = self._storage.windows(ring, numbers, self.n, last_only=last_only)
        fields["weights"] = (
            np.ones(len(numbers), np.float32) if weights is None else weights.astype(np.float32)
        )
        if history:
            fields["history"] = History(**self._storage.history(ring, numbers, as_count("history", history)))
        if self.device != _CPU:
            return Batch(**fields, gamma=self.gamma).to(self.device)
        for name, field in fields.items():
            if field is not None:
                fields[name] = _tensor(field) if type(field) is np.ndarray else map_leaves(_tensor, field)
        return Batch(**fields, gamma=self.gamma)


def _first_row(saved: Any) -> Nest:
    """Of saved columns, whose unused rows may have been left out."""
    if isinstance(saved, dict) and saved.keys() == {"rows", "head"}:
        return _first_row(saved["head"])
    if isinstance(saved, dict):
        return {key: _first_row(part) for key, part in saved.items()}
    return tuple(map(_first_row, saved)) if isinstance(saved, tuple) else saved[0].numpy()
