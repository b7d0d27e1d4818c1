"""A replay buffer of single steps that is sampled as n-step windows."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from torchtrace._checks import as_count, as_horizon, check_range
from torchtrace._nest import Nest
from torchtrace.replay.batch import Batch
from torchtrace.replay.frames import Indices, as_array
from torchtrace.replay.intake import RawStep, make_record, split_steps
from torchtrace.replay.priorities import Priorities
from torchtrace.replay.steps import StepRing, Transition

FORMAT = 1
AutoresetMode = Literal["next_step", "same_step", "disabled"]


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
        self._ring: StepRing | None = None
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
    ) -> None:
        """Store a step, or one for each environment. If it raises, nothing is stored.

        Args:
            action: an index into the network's outputs.
            mu: the probability with which ``action`` was chosen. Methods with ratios need it.
            next_mask: the actions allowed at ``next_obs``. Found by itself under "action_mask" in
                ``next_obs`` or ``info``.
            info: the step's info. With same-step autoreset it holds the final observations.
            active: false for an environment that took no step; its open episode ends there.
        """
        given = RawStep(obs, action, reward, next_obs, terminated, truncated, mu, next_mask, active)
        steps = split_steps(given, info, self.num_envs, same_step=self.autoreset_mode == "same_step")
        if not self.added:
            self._ring = None  # a refused first step must not settle the shapes
        checked = [self._check(env, step) if step.active else None for env, step in enumerate(steps)]
        if self._ring is not None:
            for env, transition in enumerate(checked):
                self._ring.append(env, transition)

    def sample(self, batch_size: int, *, weight_exponent: float = 1.0) -> Batch:
        """Draw windows, with replacement. Every stored step can start one.

        With priorities, ``batch.weights`` is probability to the power −``weight_exponent``, scaled
        so that the batch's largest is 1.
        """
        return self.sample_arrays(batch_size, weight_exponent=weight_exponent).to(self.device)

    def sample_arrays(self, batch_size: int, *, weight_exponent: float = 1.0) -> Batch:
        """``sample``, leaving what is stored on the host as NumPy arrays, for a caller who will copy them."""
        ring, count = self._filled_ring(), as_count("batch_size", batch_size)
        if self._priorities is None:
            # Quicker than Generator.integers, with a bias below 2⁻⁵³ · capacity.
            return self._gather(
                ring, ring.oldest + (self._generator.random(count) * len(self)).astype(np.int64)
            )
        check_range("weight_exponent", weight_exponent)
        indices, masses = self._priorities.sample(count, ring.added, self._generator)
        return self._gather(ring, indices, ((masses.min() / masses) ** weight_exponent).astype(np.float32))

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
        self._priorities.update(steps, sizes, added)

    def windows(self, indices: ArrayLike) -> Batch:
        """The windows that start at the given steps, which are numbered from 0 as they arrive."""
        ring, numbers = self._filled_ring(), np.array(as_array(indices), np.int64, ndmin=1)
        if numbers.min() < ring.oldest or numbers.max() >= ring.added:
            raise IndexError(f"only steps {ring.oldest} to {ring.added - 1} are in the buffer")
        return self._gather(ring, numbers).to(self.device)

    def state_dict(self) -> dict[str, Any]:
        """The contents and the generator. As with a module, the tensors share the buffer's memory."""
        return {
            "format": FORMAT,
            "settings": self._settings(),
            "generator": self._generator.bit_generator.state,
            "ring": self._ring.state_dict() if self._ring and self.added else None,
            "priorities": self._priorities.state_dict() if self.added and self._priorities else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise ValueError(f"this buffer state has format {state['format']}: it needs a newer torchtrace")
        if state["settings"] != self._settings():
            raise ValueError(f"the saved buffer has {state['settings']}, but this one has {self._settings()}")
        ring, saved = None, state["ring"]
        if saved is not None:
            record = {name: column[0].numpy() for name, column in saved["columns"].items()}
            ring = self._new_ring(saved["frames"]["example"], record)
            ring.load_state_dict(saved)
        self._ring, self._generator.bit_generator.state = ring, state["generator"]
        vars(self).pop("_priorities", None)
        if state["priorities"] and self._priorities:
            self._priorities.load_state_dict(state["priorities"])

    @cached_property
    def _priorities(self) -> Priorities | None:
        """Made on first use, by when the capacity is known to fit in memory."""
        return None if self.priority_exponent is None else Priorities(self.capacity, self.priority_exponent)

    def _settings(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("capacity", "num_envs", "frame_stack", "priority_exponent")
        }

    def _filled_ring(self) -> StepRing:
        if self._ring is None or not self._ring.added:
            raise ValueError("the buffer is empty: add a step before sampling")
        return self._ring

    def _new_ring(self, example: Nest, record: dict[str, Any]) -> StepRing:
        envs, stack = self.num_envs or 1, self.frame_stack
        return StepRing(example, record, capacity=self.capacity, envs=envs, stack=stack, device=self.device)

    def _check(self, env: int, step: RawStep) -> Transition | None:
        """Return the step ready to store, or None if it is a vector env's reset."""
        record = make_record(step)
        ring = self._ring = self._ring or self._new_ring(step.obs, record)
        ring.check(record)
        obs, ended = ring.frames.check("obs", step.obs), bool(step.terminated or step.truncated)
        if self.num_envs and self.autoreset_mode == "next_step" and ring.left_at_an_end(env, obs):
            if ended or step.reward != 0:
                raise ValueError(
                    "after an episode's end, a vector env in next-step mode only resets, but this step has a "
                    "reward or a flag: pass autoreset_mode='same_step' or 'disabled' to the buffer"
                )
            return None
        next_obs = ring.frames.check("next_obs", step.next_obs)
        ring.frames.check_shift(obs, next_obs)
        return Transition(obs, next_obs, record, ended)

    def _gather(self, ring: StepRing, indices: Indices, weights: NDArray[Any] | None = None) -> Any:
        starts = indices % ring.slots
        (steps, next_steps), columns = ring.walk(starts, self.n), ring.columns
        terminated, mu, mask = columns["terminated"].take(steps), columns.get("mu"), columns.get("next_mask")
        fields: dict[str, Any] = dict(
            obs=ring.frames.before(starts),
            action=columns["action"].take(starts),
            weights=np.ones(len(starts), np.float32) if weights is None else weights,
            indices=indices,
            reward=columns["reward"].take(steps),
            terminated=terminated,
            truncated=(steps == next_steps) > terminated,
            next_obs=ring.frames.after(steps),
            next_action=columns["action"].take(next_steps),
            next_mu=None if mu is None else mu.take(next_steps),
            next_mask=None if mask is None else mask.take(steps, 0),
        )
        return Batch(**fields, gamma=self.gamma)
