"""Targets for action values. Each method picks b, c and q in G = r + γ (b′ + λ c′ (G′ − q′)).

Equation numbers are those of Sutton & Barto, Reinforcement Learning: An Introduction, 2nd edition.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Literal

from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace.returns.recursion import Backup
from torchtrace.returns.trajectory import Trajectory, capped

_ARGUMENTS = """
b, c and q are those of G = r + γ (b′ + λ c′ (G′ − q′)), where a prime marks the next step. At one step,
Q = q(S, A), p = π(A|S), ρ = p/μ, V̄ = Σ π q and M = max q.

Args:
    path: a ``Trajectory`` of ``[..., T]`` transitions, with the action values of the states they lead to.
    gamma: γ, a number or a tensor that broadcasts to ``[..., T]``. It counts as 0 at a termination.
    n: where the recursion stops; None for the end of the episode or of the data.
    lam: λ, like γ.
    time_dim: the rewards' axis of time, if it is not the trajectory's own ``time_dim``.

Returns:
    G for each step, ``[..., T]``, without gradient.
"""


class Method:
    """Turns a choice of coefficients into ``method(path, *, gamma, n=None, lam=1.0, **options)``.

    The call returns ``[..., T]`` targets without gradient. The streaming agent reads the same
    ``coefficients`` for the backward view.
    """

    def __init__(self, coefficients: Callable[..., Backup]) -> None:
        self.coefficients = coefficients
        update_wrapper(self, coefficients)
        self.__doc__ = f"{inspect.cleandoc(coefficients.__doc__ or '')}\n{_ARGUMENTS}"
        shared = list(inspect.signature(self.__call__).parameters.values())[:-1]
        own = list(inspect.signature(coefficients).parameters.values())[1:]
        for parameter in own:
            if parameter.name in (other.name for other in shared):
                raise ValueError(
                    f"{coefficients.__name__} may not take {parameter.name}, which every method has"
                )
        own = [p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in own]
        self.__signature__ = inspect.Signature([*shared, *own], return_annotation=Tensor)

    def __call__(
        self,
        path: Trajectory,
        *,
        gamma: Scalar,
        n: int | None = None,
        lam: Scalar = 1.0,
        time_dim: int | None = None,
        **options: Any,
    ) -> Tensor:
        path = path if time_dim is None else dataclasses.replace(path, time_dim=time_dim)
        return path.returns(Backup(*self.coefficients(path, **options)), gamma=gamma, lam=lam, n=n)

    def __reduce__(self) -> str:
        """Pickle and copy by name, as a function does."""
        return self.coefficients.__qualname__


@Method
def sarsa(path: Trajectory) -> Backup:
    """n-step Sarsa (eq. 7.4) and the forward view of Sarsa(λ), uncorrected: b = q = Q, c = 1."""
    return Backup(path.unless_truncated(path.taken_value), 1.0, path.taken_value)


@Method
def expected_sarsa(path: Trajectory) -> Backup:
    """n-step Expected Sarsa (eq. 7.7), uncorrected: b = q = V̄, c = 1."""
    return Backup(path.expected_value, 1.0, path.expected_value)


@Method
def tree_backup(path: Trajectory) -> Backup:
    """Tree Backup (eq. 7.16): b = V̄, c = p, q = Q. Off-policy without behaviour probabilities."""
    return Backup(path.expected_value, path.taken_probability, path.taken_value)


@Method
def q_sigma(
    path: Trajectory,
    *,
    sigma: Scalar,
    form: Literal["control_variate", "sampled"] = "control_variate",
    rho_max: Scalar | None = None,
) -> Backup:
    """Q(σ): c = σρ + (1 − σ)p, q = Q. Both forms are Tree Backup at σ = 0.

    ``control_variate`` (eq. 7.17) has b = V̄. It is Sarsa at σ = 1 only in expectation, σ has no
    effect at n = 1, and σ may depend on the action. ``sampled`` has b = V̄ + σρ(Q − V̄). On-policy it
    is the Q(σ) of De Asis et al. (2018), exactly Sarsa at σ = 1; σ must not depend on the action.

    ``rho_max`` caps ρ inside c only, which leaves the fixed point at q_π.
    """
    if form not in ("control_variate", "sampled"):
        raise ValueError(f"form must be 'control_variate' or 'sampled', got {form!r}")
    sigma = path.fraction("sigma", sigma)
    carry = sigma * capped(path.ratio, rho_max, "rho_max") + (1 - sigma) * path.taken_probability
    bootstrap = path.expected_value
    if form == "sampled":
        bootstrap = path.unless_truncated(bootstrap + sigma * path.ratio * (path.taken_value - bootstrap))
    return Backup(bootstrap, carry, path.taken_value)


@Method
def retrace(path: Trajectory) -> Backup:
    """Retrace (Munos et al., 2016): b = V̄, c = min(1, ρ), q = Q."""
    return Backup(path.expected_value, path.ratio.clamp(max=1), path.taken_value)


@Method
def watkins(path: Trajectory) -> Backup:
    """Watkins's Q(λ): b = M, q = Q, and c = 1 while the actions are greedy (ties count), else 0."""
    return Backup(path.greedy_value, path.took_greedy.to(path.next_q.dtype), path.taken_value)


@Method
def peng(path: Trajectory) -> Backup:
    """Peng's Q(λ): b = q = M, c = 1. At λ = 1 it is the uncorrected n-step target of DQN."""
    return Backup(path.greedy_value, 1.0, path.greedy_value)
