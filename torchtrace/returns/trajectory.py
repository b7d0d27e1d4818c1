"""What the action-value methods read."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchtrace._checks import Scalar, check_positive, is_readable
from torchtrace.policies import masked
from torchtrace.returns.recursion import Rewards


class MissingFieldError(ValueError):
    """A method reads a field that the trajectory lacks."""


def importance_ratio(pi: Tensor, mu: Tensor, name: str = "mu") -> Tensor:
    """ρ = π/μ for actions that were taken."""
    if is_readable(mu) and not (mu > 0).all():
        raise ValueError(f"{name} must be positive: the behaviour policy took that action")
    return pi / mu


def capped(ratio: Tensor, cap: Scalar | None, name: str) -> Tensor:
    if cap is None:
        return ratio
    check_positive(name, cap)
    return ratio.clamp(max=cap)


@dataclass(frozen=True, kw_only=True)
class Trajectory(Rewards):
    """Transitions with the action values and policies of the states they lead to.

    Entry t describes the transition out of step t, so at a time limit ``next_*[t]`` belongs to the
    final observation. After a termination ``next_*`` is ignored; at a time limit ``next_action`` and
    ``next_mu`` are. A field is needed only by the methods that read it.

    Attributes:
        reward, terminated, truncated: ``[..., T]``.
        time_dim: the rewards' axis of time. These shapes show the default; with 0, it is ``[T, ...]``.
        next_q: action values, ``[..., T, A]``.
        next_pi: the target policy's probabilities, ``[..., T, A]``.
        next_action: the action taken next, ``[..., T]``.
        next_mu: the behaviour policy's probability of that action, ``[..., T]``.
        next_mask: true for the actions that are allowed, ``[..., T, A]``.
        next_online_q: for double Q-learning, the values that say which action is greedy, ``[..., T, A]``.
    """

    next_q: Tensor
    next_pi: Tensor | None = None
    next_action: Tensor | None = None
    next_mu: Tensor | None = None
    next_mask: Tensor | None = None
    next_online_q: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        actions = self.next_q.shape[-1:]
        trailing = dict.fromkeys(("next_q", "next_pi", "next_mask", "next_online_q"), actions)
        for name in (*trailing, "next_action", "next_mu"):
            tensor = getattr(self, name)
            if tensor is not None:
                object.__setattr__(self, name, self.aligned(name, tensor, *trailing.get(name, ())))

    @cached_property
    def taken_value(self) -> Tensor:
        """Q′ = q(S′, A′)."""
        return self._at_action(self.next_q)

    @cached_property
    def expected_value(self) -> Tensor:
        """V̄′ = Σ π q, in which an action of probability 0 may have any value."""
        return (self._policy * self.next_q).masked_fill_(self._policy == 0, 0).sum(-1)

    @cached_property
    def greedy_value(self) -> Tensor:
        """M′ = max q over the allowed actions."""
        if self.next_online_q is None:
            return self._ranking.amax(-1)
        return self.next_q.gather(-1, self._ranking.argmax(-1, keepdim=True)).squeeze(-1)

    @cached_property
    def took_greedy(self) -> Tensor:
        """Whether A′ is greedy, ties included."""
        return self._at_action(self._ranking) == self._ranking.amax(-1)

    @cached_property
    def taken_probability(self) -> Tensor:
        """p′ = π(A′|S′)."""
        return self._at_action(self._policy)

    @cached_property
    def ratio(self) -> Tensor:
        """ρ′ = p′/μ′."""
        mu = self._required("next_mu").masked_fill(self.ended, 1)
        return importance_ratio(self.taken_probability, mu.to(self._policy.dtype), "next_mu")

    def unless_truncated(self, sampled: Tensor) -> Tensor:
        """Replace a bootstrap that reads the next action by V̄′ at time limits, which have none."""
        if self.truncated is None:
            return sampled
        if self.next_pi is None and is_readable(sampled) and not (self.truncated & ~self.terminated).any():
            return sampled
        return torch.where(self.truncated, self.expected_value, sampled)

    @cached_property
    def _ranking(self) -> Tensor:
        return masked(self.next_q if self.next_online_q is None else self.next_online_q, self.next_mask)

    @cached_property
    def _policy(self) -> Tensor:
        policy = self._required("next_pi")
        if self.next_mask is not None:
            policy = torch.where(self.next_mask.bool(), policy, 0)
            policy = policy / policy.sum(-1, keepdim=True)
        if is_readable(policy):
            # The tolerance admits bfloat16, but not logits, values or a softmax over the wrong axis.
            proper = (policy.sum(-1) - 1).abs() < 0.02
            if not (proper | self.terminated).all():
                raise ValueError("next_pi must be probabilities that sum to 1 over the allowed actions")
        return policy

    @cached_property
    def _action_index(self) -> Tensor:
        return self._required("next_action").masked_fill(self.ended, 0).long().unsqueeze(-1)

    def _at_action(self, table: Tensor) -> Tensor:
        return table.gather(-1, self._action_index).squeeze(-1)

    def _required(self, name: str) -> Tensor:
        tensor = getattr(self, name)
        if tensor is None:
            sources = {"next_mu": " (in replay, pass mu= to add)", "next_pi": " (in replay, pass a policy)"}
            raise MissingFieldError(
                f"this method needs {name}, which the trajectory lacks{sources.get(name, '')}"
            )
        return tensor
