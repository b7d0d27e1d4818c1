"""Policies: callables from action values ``[..., A]``, and an optional mask, to probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtrace._checks import Scalar, check_positive, check_range

Policy = Callable[..., Tensor]


def policy(function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """For ``behaviour=`` and ``target=``: marks a function from raw observations to ``[B, actions]``."""
    function.is_policy = True  # type: ignore[attr-defined]
    return function


def find_mask(obs: Any, info: dict[str, Any] | None) -> Any:
    """The allowed actions, from wherever Gymnasium environments put them, or None."""
    if isinstance(obs, dict) and "action_mask" in obs:
        return obs["action_mask"]
    return info.get("action_mask") if isinstance(info, dict) else None


def masked(q: Tensor, mask: Tensor | None) -> Tensor:
    """Give the actions that are not allowed a value of −∞."""
    return q if mask is None else torch.where(mask.bool(), q, -torch.inf)


def probabilities(policy: Policy, q: Tensor, mask: Tensor | None) -> Tensor:
    """Call a policy, which need not take a mask where there is none."""
    return policy(q) if mask is None else policy(q, mask)


def sample(weights: Tensor, noise: Tensor) -> Tensor:
    """Draw an action per row, given standard exponential ``noise`` of the same shape.

    Noise comes from outside so that compiled and eager steps draw alike. Unlike a search of the
    cumulative sum, this race cannot round its way to an action of probability 0.
    """
    return torch.where(weights > 0, weights / noise, -1).argmax(-1)


def select_action(table: Tensor, action: Tensor) -> Tensor:
    """Each row's entry for its action. Unlike ``gather``, its gradient fuses with its neighbours."""
    return torch.where(
        torch.arange(table.shape[-1], device=table.device) == action.unsqueeze(-1), table, 0
    ).sum(-1)


class Fixed:
    """The same probabilities in every state, shared among the allowed actions."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights

    def __call__(self, q: Tensor, mask: Tensor | None = None) -> Tensor:
        weights = self.weights.expand_as(q) if mask is None else self.weights * mask
        return weights / weights.sum(-1, keepdim=True)


class Greedy:
    """All probability on the best allowed action, shared equally among ties."""

    def __call__(self, q: Tensor, mask: Tensor | None = None) -> Tensor:
        q = masked(q, mask)
        best = (q == q.amax(-1, keepdim=True)).to(q.dtype)
        return best / best.sum(-1, keepdim=True)


class EpsilonGreedy:
    """Greedy, except that with probability ``epsilon`` the action is uniform over those allowed."""

    def __init__(self, epsilon: Scalar) -> None:
        check_range("epsilon", epsilon)
        self.epsilon = epsilon

    def __call__(self, q: Tensor, mask: Tensor | None = None) -> Tensor:
        uniform: Scalar = 1 / q.shape[-1]
        if mask is not None:
            allowed = mask.bool().to(q.dtype)
            uniform = allowed / allowed.sum(-1, keepdim=True)
        return (1 - self.epsilon) * Greedy()(q, mask) + self.epsilon * uniform


class Softmax:
    """Probabilities in proportion to exp(q / temperature) over the allowed actions."""

    def __init__(self, temperature: Scalar = 1.0) -> None:
        check_positive("temperature", temperature)
        self.temperature = temperature

    def __call__(self, q: Tensor, mask: Tensor | None = None) -> Tensor:
        return torch.softmax(masked(q, mask) / self.temperature, -1)
