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
from torchtrace.options import Fraction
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


def window_gradients(
    network: Network,
    weights: Weights,
    numbers: WindowOptions,
    inputs: Nest,
    action: Tensor,
    path: Trajectory,
    importance: Tensor | float = 1.0,
    last_only: bool = False,
) -> tuple[Weights, Tensor, Metrics]:
    """The gradient of the mean ½δ² for the first steps of ``[B, n]`` windows, each δ, and the metrics.

    With ``last_only``, only the values of each window's last state are true.
    """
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
    logged = metrics.errors(target - value, value * numbers.reward_unit)
    return grads, target - value, logged | metrics.backups(length, path, backup.carry, last_only)
