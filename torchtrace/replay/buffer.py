"""A replay buffer of single steps that is sampled as n-step windows."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from torchtrace import migrations
from torchtrace._checks import as_count, as_horizon, check_range
from torchtrace._nest import Nest, map_leaves, with_leaves
from torchtrace._saving import from_plain, to_plain
from torchtrace.replay.batch import Batch
from torchtrace.replay.intake import (
    Arguments,
    as_array,
    check_record,
    checked_leaves,
    make_record,
    split_steps,
)
from torchtrace.replay.priorities import Priorities
from torchtrace.replay.ring import Ring, Storage

AutoresetMode = Literal["next_step", "same_step", "disabled"]

_SMALLEST_PRIORITY = 1e-12
# Resets without a flag come now and then. So many in a row mean that the observations are being changed.
_MOST_BREAKS = 8


class NStepReplayBuffer:
    """Stores each step and observation once, and gathers windows of ``n`` steps when sampled.

    Targets therefore use today's network and policy. A window ends like a time limit where no next
    action is stored, and where an episode was reset without a flag (``obs`` is not the last
    ``next_obs``). Observations may be arrays, numbers, or dicts and tuples of them.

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
        self._tails: list[Any] = []
        """Each environment's last ``next_obs``, whether that ended an episode, and its breaks in a row."""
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
    ) -> None:
        """Store a step, or one for each environment. If it raises, nothing is stored.

        Args:
            action: an index into the network's outputs.
            mu: the probability with which ``action`` was chosen. Methods with ratios need it.
            next_mask: the actions allowed at ``next_obs``. Found by itself under "action_mask" in
                ``next_obs`` or ``info``.
            info: the step's info. With same-step autoreset it holds the final observations.
            active: false for an environment that took no step; its open episode ends there.
            first: whether ``obs`` starts an episode. By default it does unless it equals the last
                ``next_obs``. If you say that it does not, that ``next_obs`` stands for it.
        """
        given = dict(obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated)
        given.update(truncated=truncated, mu=mu, next_mask=next_mask, active=active, first=first)
        steps = split_steps(given, info, self.num_envs, same_step=self.autoreset_mode == "same_step")
        if not self.added:
            self._ring = None  # a refused first step must not settle the shapes
        checked = [self._check(env, step) if step["active"] else None for env, step in enumerate(steps)]
        if self._ring is None:
            return
        storage = self._storage
        for env, step in enumerate(checked):
            if step is None:
                self._tails[env] = (None, True, 0)
                continue
            opening, next_leaves, record, self._tails[env] = step
            if opening is not None:
                roomy = storage.grown(self._ring) if storage.is_crowded(self._ring) else self._ring
                self._ring = storage.begin(roomy, env, opening, True)
            self._ring = storage.append(self._ring, env, next_leaves, record, True)

    def sample(self, batch_size: int, *, weight_exponent: float = 1.0) -> Batch:
        """Draw windows, with replacement. Every stored step can start one.

        With priorities, ``batch.weights`` is probability to the power −``weight_exponent``, scaled
        so that the batch's largest is 1.
        """
        ring, count = self._filled_ring(), as_count("batch_size", batch_size)
        oldest = ring.added - len(self)
        if self._priorities is None:
            # Quicker than Generator.integers, with a bias below 2⁻⁵³ · capacity.
            return self._gather(ring, oldest + (self._generator.random(count) * len(self)).astype(np.int64))
        check_range("weight_exponent", weight_exponent)
        priorities = self._admit_new_steps(self._priorities)
        draws = self._generator.random((priorities.depth, count, 1))
        return self._gather(ring, *priorities.sample(draws, oldest, self.capacity, weight_exponent))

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

    def windows(self, indices: ArrayLike) -> Batch:
        """The windows that start at the given steps, which are numbered from 0 as they arrive."""
        ring, numbers = self._filled_ring(), np.array(as_array(indices), np.int64, ndmin=1)
        oldest = ring.added - len(self)
        if numbers.min() < oldest or numbers.max() >= ring.added:
            raise IndexError(f"only steps {oldest} to {ring.added - 1} are in the buffer")
        return self._gather(ring, numbers)

    def state_dict(self) -> dict[str, Any]:
        """The contents and the generator. As with a module, the tensors share the buffer's memory."""
        contents = None
        if self.added:
            example = [torch.from_numpy(np.zeros(*leaf)) for leaf in self._storage.layout]
            contents = {
                "example": with_leaves(self._storage.template, example),
                "ring": to_plain(self._ring),
                "tails": [(obs and [leaf.hex() for leaf in obs], *rest) for obs, *rest in self._tails],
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
            columns = saved["ring"]["columns"]
            record = {
                name: (held["head"] if isinstance(held, dict) else held)[0] for name, held in columns.items()
            }
            self._ring = from_plain(
                self._set_up(saved["example"], map_leaves(as_array, record)), saved["ring"], None
            )
            self._priorities = from_plain(self._priorities, saved["priorities"], None)
            self._tails = [(obs and list(map(bytes.fromhex, obs)), *rest) for obs, *rest in saved["tails"]]
            self._admitted = saved["admitted"]

    def _settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("capacity", "num_envs", "frame_stack", "priority_exponent")
        }

    def _filled_ring(self) -> Ring:
        if self._ring is None or not self._ring.added:
            raise ValueError("the buffer is empty: add a step before sampling")
        return self._ring

    def _set_up(self, obs: Nest, record: dict[str, Any]) -> Ring:
        """The first step settles the shapes."""
        envs, frames_on = self.num_envs or 1, None if self.device.type == "cpu" else self.device
        self._storage = Storage(map_leaves(as_array, obs), self.capacity, envs, self.frame_stack)
        ring = self._storage.init(
            {name: np.asarray(value) for name, value in record.items()}, None, frames_on
        )
        self._tails = [(None, True, 0)] * envs
        is_uniform, self._admitted = self.priority_exponent is None, 0
        self._priorities = None if is_uniform else Priorities.empty(self.capacity, np.float64, None)
        return ring

    def _check(self, env: int, step: Arguments) -> tuple[Any, ...] | None:
        """The step's opening, next observation, record and tail. None for a vector env's reset."""
        record = make_record(step)
        self._ring = self._ring or self._set_up(step["obs"], record)
        check_record(record, self._ring.columns)
        obs = checked_leaves("obs", step["obs"], self._storage)
        ended = bool(step["terminated"] or step["truncated"])
        last_obs, had_ended, breaks = self._tails[env]
        first = step["first"]
        goes_on = last_obs == [leaf.tobytes() for leaf in obs] if first is None else not first and last_obs
        if goes_on and had_ended and self.num_envs and self.autoreset_mode == "next_step":
            if ended or record["reward"] != 0:
                raise ValueError(
                    "after an episode's end, a vector env in next-step mode only resets, but this step has a "
                    "reward or a flag: pass autoreset_mode='same_step' or 'disabled' to the buffer"
                )
            return None
        if not had_ended:
            breaks = breaks + 1 if first is None and not goes_on and self.n != 1 else 0
        if breaks >= _MOST_BREAKS:
            raise ValueError(
                f"for {breaks} steps in a row, obs has not been the last next_obs, so every window is cut "
                "to one step. Store observations before any running normaliser, or pass first= to say where "
                "episodes start."
            )
        next_obs = checked_leaves("next_obs", step["next_obs"], self._storage)
        if self.frame_stack and any(
            a[1:].tobytes() != b[:-1].tobytes() for a, b in zip(obs, next_obs, strict=True)
        ):
            raise ValueError("with frame_stack, next_obs must be obs moved on by one frame")
        tail = ([leaf.tobytes() for leaf in next_obs], ended, breaks)
        return None if goes_on and not had_ended else obs, next_obs, record, tail

    def _admit_new_steps(self, priorities: Priorities) -> Priorities:
        """Give the steps added since the last call the highest priority, so that ``add`` need do nothing."""
        if self.added > self._admitted:
            steps = np.arange(max(self._admitted, self.added - self.capacity), self.added)
            priorities.with_masses(steps % self.capacity, priorities.highest)
            self._admitted = self.added
        return priorities

    def _gather(self, ring: Ring, numbers: NDArray[Any], weights: NDArray[Any] | None = None) -> Batch:
        weights = np.ones(len(numbers), np.float32) if weights is None else weights.astype(np.float32)
        fields = self._storage.windows(ring, numbers, self.n)
        return Batch(**fields, weights=weights, gamma=self.gamma).to(self.device)  # type: ignore[arg-type]
