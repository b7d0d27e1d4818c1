"""Learning about one policy from another's actions, given only the probabilities of those taken."""

from typing import Literal

import torch
from torch import Tensor

from torchtrace._checks import Scalar, check_range
from torchtrace.returns.recursion import Backup, Rewards
from torchtrace.returns.trajectory import capped, importance_ratio


def importance_weights(
    pi: Tensor,
    mu: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    n: int | None = None,
    kind: Literal["state", "sarsa", "expected_sarsa"] = "state",
    time_dim: int = -1,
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
    steps = Rewards(reward=pi, terminated=terminated, truncated=truncated, time_dim=time_dim)
    pi, mu = steps.aligned("pi", pi), steps.aligned("mu", mu)
    if kind != "state":
        pi, mu = pi.masked_fill(steps.ended, 1), mu.masked_fill(steps.ended, 1)
    ratio = importance_ratio(pi, mu)
    last = torch.ones_like(ratio) if kind == "expected_sarsa" else ratio
    return steps.scan(torch.zeros_like(ratio), ratio, last, n)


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
    time_dim: int = -1,
) -> Tensor:
    """V-trace (Espeholt et al., 2018): G = v + min(``rho_max``, ρ) δ + γλ min(``c_max``, ρ) (G′ − v′).

    ``pi`` and ``mu`` are the probabilities of each step's own action. A cap on ρ in the first term
    moves the fixed point from v_π towards v_μ. With both caps None this is the off-policy λ-return
    with control variates (eq. 12.22).
    """
    steps = Rewards(reward=reward, terminated=terminated, truncated=truncated, time_dim=time_dim)
    gamma, lam = steps.fraction("gamma", gamma), steps.fraction("lam", lam)
    value, next_value = steps.aligned("value", value), steps.aligned("next_value", next_value)
    ratio = importance_ratio(steps.aligned("pi", pi), steps.aligned("mu", mu))
    error = capped(ratio, rho_max, "rho_max") * (steps.one_step(next_value, gamma) - value)
    return value + steps.scan(error, gamma * lam * capped(ratio, c_max, "c_max"), error, n)


def continuous_retrace(
    reward: Tensor,
    next_value: Tensor,
    next_q: Tensor,
    next_log_pi: Tensor,
    next_log_mu: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    lam: Scalar = 1.0,
    n: int | None = None,
    c_max: Scalar | None = 1.0,
    exponent: Scalar = 1.0,
    time_dim: int = -1,
) -> Tensor:
    """Retrace for any action: G = r + γ (V̄′ + λ c′ (G′ − Q′)), with c = min(``c_max``, ρ^``exponent``).

    ``c_max=None`` is per-decision importance sampling, and ``exponent=0`` is Q^π(λ). For actions of d
    entries, ``exponent=1/d`` keeps the traces from vanishing.

    Args:
        next_value: V̄′, the mean of q(S′, ·) under the target policy, as from a few sampled actions.
        next_q: Q′, the value of the action that was taken next. It is ignored at an episode's end, as are
            the next two.
        next_log_pi, next_log_mu: that action's log-probability under the target and behaviour policies.
    """
    steps = Rewards(reward=reward, terminated=terminated, truncated=truncated, time_dim=time_dim)
    check_range("exponent", exponent)
    log_ratio = steps.aligned("next_log_pi", next_log_pi) - steps.aligned("next_log_mu", next_log_mu)
    # Where π is 0, an exponent of 0 would give 0 · ∞.
    carry = capped((exponent * log_ratio.clamp(min=torch.finfo(log_ratio.dtype).min)).exp(), c_max, "c_max")
    backup = Backup(
        steps.aligned("next_value", next_value), carry.to(next_q.dtype), steps.aligned("next_q", next_q)
    )
    return steps.returns(backup, gamma=gamma, lam=lam, n=n)
