"""Fitting action values to the targets of n-step windows, from replay or online."""

from typing import Any

import torch
from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.control import Control, Epsilon
from torchtrace.agents.parts.descent import DescentOptions
from torchtrace.agents.parts.queue import Horizon
from torchtrace.nets.network import Network, Weights
from torchtrace.options import Fraction, without_effect
from torchtrace.policies import select_action
from torchtrace.returns import Trajectory, importance_weights, q_sigma
from torchtrace.returns.recursion import scan
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class WindowEpsilon(Epsilon):
    end: Fraction = 0.2


class WindowOptions(Horizon, Control, DescentOptions):
    epsilon: WindowEpsilon = WindowEpsilon()
    lam: Fraction = 1.0
    importance_sampling: bool = False
    online: bool = False

    def unused(self, task: Task | None) -> dict[str, str]:
        # At n = 1 nothing is carried, and the default form of Q(σ) has σ only in its carry.
        in_the_carry = ("sigma", "sigma_final") if self.form == "control_variate" else ()
        return (
            without_effect(self.n == 1, "n=1", "lam")
            | without_effect(self.n == 1 and self.method == "expected_sarsa", "n=1", "importance_sampling")
            | without_effect(self.n == 1 and self.target_method is q_sigma, "n=1", "rho_max", *in_the_carry)
            | without_effect(
                self.method not in ("sarsa", "expected_sarsa"), f"method={self.method}", "importance_sampling"
            )
            | super().unused(task)
        )

    @property
    def has_stored_ratios(self) -> bool:
        return self.importance_sampling or self.method_reads("next_mu")


def window_gradients(
    network: Network,
    weights: Weights,
    numbers: WindowOptions,
    inputs: Nest,
    action: Tensor,
    path: Trajectory,
    importance: Tensor | float = 1.0,
) -> tuple[Weights, Tensor, Metrics]:
    """The gradient of the mean ½δ² for the first steps of ``[B, n]`` windows, each δ, and the metrics."""
    backup = numbers.backup(path)
    target = path.returns(backup, gamma=numbers.gamma, lam=numbers.lam, n=None)[:, 0]
    if numbers.importance_sampling:
        assert path.next_mu is not None
        kind: Any = numbers.method
        ratios = importance_weights(path.taken_probability, path.next_mu, terminated=path.ended, kind=kind)
        importance = importance * ratios[:, 0]

    def loss(q: Tensor) -> Tensor:
        return 0.5 * (importance * (target - select_action(q, action)).square()).mean()

    q, grads = network.loss_gradients(weights, inputs, loss)
    value, ones = select_action(q, action), torch.ones_like(path.reward)
    length = scan(ones, numbers.lam * backup.carry, ones, stop=path.ended, n=None)[:, 0]
    logged = metrics.errors(target - value, value * numbers.reward_unit) | metrics.backups(
        length, path, backup.carry
    )
    return grads, target - value, logged
