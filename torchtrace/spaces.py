"""What the networks and agents need to know about a task, in terms that need no Gymnasium."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchtrace._nest import Nest


@dataclass(frozen=True, eq=False)
class Field:
    """One array of an observation or action, with a bound for each entry."""

    low: NDArray[Any]
    high: NDArray[Any]
    categorical: bool = False
    """Whether the entries name classes, from ``low`` to ``high``, rather than measure amounts."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.low.dtype

    @cached_property
    def is_bounded(self) -> bool:
        return bool((np.abs([self.low, self.high]) < 1e30).all())

    @property
    def is_pixels(self) -> bool:
        return self.dtype == np.uint8 and not self.categorical and bool((self.high == 255).all())

    @property
    def is_image(self) -> bool:
        return not self.categorical and (
            len(self.shape) in (3, 4) or (len(self.shape) == 2 and self.is_pixels)
        )


@dataclass(frozen=True)
class Task:
    observation: Nest
    """A ``Field``, or dicts and tuples of them."""
    action: Field
    masked: bool = False
    frame_stack: int | None = None
    """How many frames each observation stacks on its first axis, if it is known to."""

    @property
    def actions(self) -> int:
        """How many discrete actions there are, or the size of a continuous one."""
        return (
            int(self.action.high - self.action.low) + 1 if self.action.categorical else self.action.low.size
        )

    def env_action(self, actions: NDArray[Any]) -> Any:
        """A batch of one of the agents' actions, as a single environment takes it."""
        return (
            actions.item() + self.action.low.item() if self.action.categorical else self.bounded(actions[0])
        )

    def bounded(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Continuous actions, ``[..., actions]`` on a scale of ±1, in the environment's own bounds."""
        low, high = self.action.low, self.action.high
        actions = actions.reshape(actions.shape[:-1] + low.shape)
        if self.action.is_bounded:
            actions = low + (actions + 1) * (high - low) / 2
        return actions.clip(low, high).astype(low.dtype)


class TimeStep(NamedTuple):
    """What the environments return: one entry each, or bare values from a single environment."""

    obs: Nest
    mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    first: Any
    """The observation starts an episode. No action led to it, and it has no reward."""
