"""Importance weights, and V-trace, for learning about one policy from another's actions."""

from typing import Literal

import torch
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace.returns.recursion import Rewards, scan
from torchtrace.returns.trajectory import capped, importance_ratio


def importance_weights(
    pi: Tensor,
    mu: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    n: int | None = None,
    kind: Literal["state", "sarsa", "expected_sarsa"] = "state",
) -> Tensor:
    """The product of ratios ρ = ``pi``/``mu`` that multiplies an n-step update (eq. 7.9 to 7.11).

    ================  =====================  ==========================
    kind              product                ``pi`` and ``mu`` describe
    ================  =====================  ==========================
    state             ρ_t ⋯ ρ_{t+n−1}        each step's own action
    sarsa             ρ_{t+1} ⋯ ρ_{t+n}      each step's next action
    expected_sarsa    ρ_{t+1} ⋯ ρ_{t+n−1}    each step's next action
    ================  =====================  ==========================

    Every product stops with its episode, whose last step has no next action.
    """
    if kind not in ("state", "sarsa", "expected_sarsa"):
        raise ValueError(f"kind must be 'state', 'sarsa' or 'expected_sarsa', got {kind!r}")
    steps = Rewards(reward=pi, terminated=terminated, truncated=truncated)
    pi, mu = steps.aligned("pi", pi), steps.aligned("mu", mu)
    if kind != "state":
        pi, mu = pi.masked_fill(steps.ended, 1), mu.masked_fill(steps.ended, 1)
    ratio = importance_ratio(pi, mu)
    last = torch.ones_like(ratio) if kind == "expected_sarsa" else ratio
    return scan(torch.zeros_like(ratio), ratio, last, stop=steps.ended, n=n)


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    pi: Tensor,
    mu: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    lam: Scalar = 1.0,
    n: int | None = None,
    rho_max: Scalar | None = 1.0,
    c_max: Scalar | None = 1.0,
) -> Tensor:
    """V-trace (Espeholt et al., 2018): G = v + min(``rho_max``, ρ) δ + γλ min(``c_max``, ρ) (G′ − v′).

    ``pi`` and ``mu`` are the probabilities of each step's own action. A cap on ρ in the first term
    moves the fixed point from v_π towards v_μ. With both caps None this is the off-policy λ-return
    with control variates (eq. 12.22).
    """
    steps = Rewards(reward=reward, terminated=terminated, truncated=truncated)
    gamma, lam = steps.fraction("gamma", gamma), steps.fraction("lam", lam)
    value, next_value = steps.aligned("value", value), steps.aligned("next_value", next_value)
    ratio = importance_ratio(steps.aligned("pi", pi), steps.aligned("mu", mu))
    error = capped(ratio, rho_max, "rho_max") * (steps.one_step(next_value, gamma) - value)
    return value + scan(error, gamma * lam * capped(ratio, c_max, "c_max"), error, stop=steps.ended, n=n)
