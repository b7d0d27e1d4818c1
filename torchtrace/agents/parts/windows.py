"""Fitting action values to the targets of n-step windows, from replay or online."""

from typing import Any

import torch
from torch import Tensor

from torchtrace._nest import Nest
from torchtrace.agents.parts import metrics
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.control import Control, Epsilon
from torchtrace.agents.parts.descent import DescentOptions
from torchtrace.agents.parts.queue import Horizon
from torchtrace.nets.network import Network, Weights
from torchtrace.options import Fraction
from torchtrace.policies import select_action
from torchtrace.returns import Trajectory, importance_weights, q_sigma
from torchtrace.returns.recursion import scan
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task


class WindowEpsilon(Epsilon):
    end: Fraction = 0.2


class WindowOptions(Horizon, Control, DescentOptions, Centering):
    epsilon: WindowEpsilon = WindowEpsilon()
    lam: Fraction = 1.0
    importance_sampling: bool = False
    online: bool = False

    def unused(self, task: Task | None) -> dict[str, str]:
        unused = {}
        if self.n == 1:  # nothing is carried
            keys = ["lam", "importance_sampling"] if self.method == "expected_sarsa" else ["lam"]
            if self.target_method is q_sigma:
                keys += ["rho_max"] if self.form == "sampled" else ["rho_max", "sigma", "sigma_final"]
            unused = dict.fromkeys(keys, "n=1")
        if self.method not in ("sarsa", "expected_sarsa"):
            unused["importance_sampling"] = f"method={self.method}"
        return unused | super().unused(task)

    @property
    def has_stored_ratios(self) -> bool:
        return self.importance_sampling or self.method_reads("next_mu")


class Fit:
    """The mean ½δ² of action values against a method's targets. ``loss`` leaves each δ, and the metrics.

    Args:
        action: ``[B, K]``, those of the first K steps of each ``[B, T]`` window, which are the ones fitted.
        valid: which of those steps count, if not all.
        last_only: whether only the values of each window's last state are true.
    """

    td_error: Tensor
    metrics: Metrics

    def __init__(
        self,
        numbers: WindowOptions,
        action: Tensor,
        importance: Tensor | float = 1.0,
        valid: Tensor | None = None,
        *,
        last_only: bool = False,
    ) -> None:
        self._numbers, self._action, self._importance = numbers, action, importance
        self._valid, self._last_only = valid, last_only

    def loss(self, q: Tensor, path: Trajectory) -> Tensor:
        numbers, valid, count = self._numbers, self._valid, self._action.shape[1]
        n = None if count == 1 else numbers.n
        value, backup, importance = select_action(q, self._action), numbers.backup(path), self._importance
        rewards = numbers.recentered(path, backup, value, valid)
        error = rewards.returns(backup, gamma=numbers.gamma, lam=numbers.lam, n=n)[:, :count] - value
        if numbers.importance_sampling:
            assert path.next_mu is not None
            kind: Any = numbers.method
            ratios = importance_weights(
                path.taken_probability, path.next_mu, terminated=path.ended, n=n, kind=kind
            )
            importance = importance * ratios[:, :count]

        ones, self.td_error = torch.ones_like(path.reward), error.detach()
        length = scan(ones, numbers.lam * backup.carry, ones, stop=path.ended, n=n)[:, :count]
        self.metrics = metrics.errors(self.td_error, value.detach() * numbers.reward_unit, valid)
        self.metrics |= metrics.backups(
            length if valid is None else (length, valid), path, backup.carry, self._last_only
        )
        return regression(error, importance, valid)


def regression(error: Tensor, importance: Tensor | float, valid: Tensor | None) -> Tensor:
    losses = 0.5 * importance * error.square()
    return losses.mean() if valid is None else (losses * valid).sum() / valid.sum().clamp(min=1)


def window_gradients(
    network: Network, weights: Weights, inputs: Nest, path: Trajectory, fit: Fit
) -> tuple[Weights, Tensor, Metrics]:
    """For the first steps of ``[B, n]`` windows: the gradient, each δ, and the metrics."""
    grads = network.loss_gradients(weights, inputs, lambda q: fit.loss(q[:, None], path))[1]
    return grads, fit.td_error[:, 0], fit.metrics
