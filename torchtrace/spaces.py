"""What the networks and agents need to know about a task, in terms that need no Gymnasium."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchtrace._nest import Nest


@dataclass(frozen=True, eq=False)
class Field:
    """One array of an observation or action, with a bound for each entry."""

    unwatched = True

    low: NDArray[Any]
    high: NDArray[Any]
    categorical: bool = False
    """Whether the entries name classes, from ``low`` to ``high``, rather than measure amounts."""
    is_strict: bool = False
    """Whether the bounds must hold. A Box's are only advice."""
    is_wide: bool = False
    """Whether its entries may need float64 until they are standardised."""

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
    unwatched = True

    observation: Nest
    """A ``Field``, or dicts and tuples of them."""
    action: Field
    masked: bool = False
    frame_stack: int | None = None
    """How many frames each observation stacks on its first axis, if it is known to."""
    time_limit: int | None = None
    spaces: dict[str, Any] = field(default_factory=dict)
    """Gymnasium's ``observation_space`` and ``action_space``, for users' networks."""
    is_continuing: bool = False
    """Whether the environment's metadata says so."""

    @cached_property
    def actions(self) -> int:
        """How many discrete actions there are, or the size of a continuous one."""
        return (
            int(self.action.high - self.action.low) + 1 if self.action.categorical else self.action.low.size
        )

    def env_actions(self, actions: NDArray[Any]) -> Any:
        """The environments' own actions for the agents', which are indices from 0 or on a scale of ±1."""
        if self.action.categorical:
            return (actions + self._first_action if self._first_action else actions).tolist()
        low, high = self.action.low, self.action.high
        actions = self.rescaled(actions, low, high)
        if not np.isfinite(actions).all():
            raise FloatingPointError("an action is not finite")
        return (actions if low.dtype.kind == "f" else actions.round()).clip(low, high).astype(low.dtype)

    def rescaled(self, actions: Any, low: Any, high: Any) -> Any:
        """Continuous actions on the environment's scale, as arrays or as tensors."""
        actions = actions.reshape(*actions.shape[:-1], *low.shape)
        return low + (actions + 1) * (high - low) / 2 if self.action.is_bounded else actions

    @cached_property
    def _first_action(self) -> int:
        return int(self.action.low)


class TimeStep(NamedTuple):
    """What the environments give, with a row for each."""

    obs: Nest
    mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    first: Any
    """The observation starts an episode. No action led to it, and it has no reward."""
