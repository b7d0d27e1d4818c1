"""The choices that make an algorithm of action values, whichever view computes it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.policies import Policy, probabilities, sample, select_action
from torchtrace.returns import Backup, Method, Trajectory
from torchtrace.returns.sigma import resolve_sigma


@dataclass(frozen=True)
class Control:
    method: Method
    behaviour: Policy
    target: Policy
    options: dict[str, Any] = field(default_factory=dict)
    """For the method. ``sigma`` may be a function of raw observations, or of those and actions."""

    def choose(self, q: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions from the behaviour policy, and their probabilities."""
        mu = probabilities(self.behaviour, q, mask)
        action = sample(mu, noise)
        return action, select_action(mu, action)

    def backup(self, path: Trajectory, next_obs: Nest, next_action: Tensor) -> Backup:
        return self.method.coefficients(path, **resolve_sigma(self.options, next_obs, next_action))
