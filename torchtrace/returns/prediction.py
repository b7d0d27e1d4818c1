"""Targets for state values. Time is along ``time_dim``; entry t is the transition out of step t.

``next_value[t]`` is the value of the state that it leads to: at a time limit, the final observation's.

Equation numbers are those of Sutton & Barto, Reinforcement Learning: An Introduction, 2nd edition.
"""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace.returns.recursion import Backup, Rewards


def lambda_return(
    reward: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    lam: Scalar,
    n: int | None = None,
    time_dim: int = -1,
) -> Tensor:
    """The λ-return G = r + γ((1 − λ)v′ + λG′) (eq. 12.18); with ``n``, the truncated one (eq. 12.9)."""
    steps = Rewards(reward=reward, terminated=terminated, truncated=truncated, time_dim=time_dim)
    next_value = steps.aligned("next_value", next_value)
    return steps.returns(Backup(next_value, 1.0, next_value), gamma=gamma, lam=lam, n=n)


def n_step_return(
    reward: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    n: int | None = None,
    time_dim: int = -1,
) -> Tensor:
    """G = r_t + γ r_{t+1} + … + γⁿ v_{t+n} (eq. 7.1). ``n=None`` is the Monte Carlo return."""
    return lambda_return(
        reward,
        next_value,
        terminated=terminated,
        truncated=truncated,
        time_dim=time_dim,
        gamma=gamma,
        lam=1.0,
        n=n,
    )


def compound_return(
    reward: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    weights: Mapping[int | None, float],
    time_dim: int = -1,
) -> Tensor:
    """Σ w_n G_{t:t+n} (section 12.1). ``weights`` maps each n to its share, as in ``{2: 0.5, 4: 0.5}``."""
    shares = weights.values()
    if not (all(share > 0 for share in shares) and math.isclose(sum(shares), 1, rel_tol=1e-6)):
        raise ValueError(f"weights must be positive and sum to 1, got {dict(weights)}")
    within = partial(
        n_step_return, reward, next_value, terminated=terminated, truncated=truncated, time_dim=time_dim
    )
    return torch.stack([share * within(gamma=gamma, n=n) for n, share in weights.items()]).sum(0)


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    *,
    terminated: Tensor,
    truncated: Tensor | None = None,
    gamma: Scalar,
    lam: Scalar,
    n: int | None = None,
    time_dim: int = -1,
) -> Tensor:
    """The generalised advantage estimate (Schulman et al., 2016): the λ-return minus ``value``."""
    target = lambda_return(
        reward,
        next_value,
        terminated=terminated,
        truncated=truncated,
        time_dim=time_dim,
        gamma=gamma,
        lam=lam,
        n=n,
    )
    return target - Rewards(reward=reward, terminated=terminated).aligned("value", value)
