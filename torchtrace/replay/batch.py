"""Sampled windows, and the targets that they give under today's network and policy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtrace._checks import is_readable
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.policies import Policy, probabilities
from torchtrace.returns import Trajectory, compound_return, gae, lambda_return, n_step_return, vtrace
from torchtrace.returns.sigma import resolve_sigma

QNetwork = Callable[[Any], Tensor]

_LONGEST_PADDED = 32
_OF_STATE_VALUES = (n_step_return, lambda_return, compound_return, gae)


class History(NamedTuple):
    """The steps before each window's first, oldest first: ``[B, history, ...]``."""

    obs: Nest
    action: Nest
    reward: Tensor
    extras: Nest
    valid: Tensor
    """False before the episode's start, or the oldest stored step. Those entries repeat the earliest step."""


class Batch(NamedTuple):
    """B windows of up to n steps. A window that ends early repeats its last step, flagged as an end."""

    obs: Nest
    """The first observation of each window, ``[B, ...]``."""
    action: Nest
    """The action taken there, ``[B, ...]``."""
    weights: Tensor
    """Importance weights for prioritised sampling, ``[B]``; ones otherwise."""
    indices: Tensor
    """How many steps had been stored before each window's first, ``[B]``."""
    reward: Tensor
    """This field and those below are ``[B, n, ...]``, as in ``returns.Trajectory``."""
    terminated: Tensor
    truncated: Tensor
    next_obs: Nest
    next_action: Nest
    next_mu: Tensor | None
    next_mask: Tensor | None
    gamma: float
    extras: Nest = None
    """Of each window's first step, ``[B, ...]``."""
    history: History | None = None

    @property
    def valid(self) -> Tensor:
        """``[B, n]``, false on padding."""
        return _valid(self.terminated | self.truncated)

    def n_step(self) -> tuple[Tensor, Tensor, Nest]:
        """``reward, discount, last_obs``, for the target ``reward + discount * value(last_obs)``.

        It has no off-policy correction. Both numbers are ``[B]`` in torch's default dtype; with vector
        rewards, they are ``[B, K]`` and ``[B, 1]``.
        """
        fields: Any = (self.reward, self.terminated, self.truncated)
        # NumPy starts each of these small operations in a third of torch's time.
        is_plain = (
            type(self.gamma) is float and self.reward.dtype is torch.float64 and is_readable(self.reward)
        )
        rewards, terminated, truncated = [field.numpy(force=True) for field in fields] if is_plain else fields
        xp, place = (np, {}) if is_plain else (torch, {"device": rewards.device})
        powers = self.gamma ** xp.arange(terminated.shape[1] + 1, dtype=rewards.dtype, **place)
        valid = xp.asarray(_valid(terminated | truncated), dtype=rewards.dtype)
        lengths = xp.asarray(valid @ powers[:-1] ** 0, dtype=xp.int64)
        discount = powers[lengths] * ~terminated[:, -1]
        if rewards.ndim > 2:
            rewards, trailing = xp.moveaxis(rewards, 1, -1), (slice(None), *[None] * (rewards.ndim - 2))
            valid, discount = valid[trailing], discount[trailing]
        dtype = torch.get_default_dtype()
        reward, discount = (
            torch.from_numpy(x) if is_plain else x for x in ((rewards * valid) @ powers[:-1], discount)
        )
        return reward.type(dtype), discount.type(dtype), map_leaves(_last_step, self.next_obs)

    def targets(
        self,
        method: Callable[..., Tensor],
        target_net: QNetwork,
        policy: Policy | None = None,
        *,
        online_net: QNetwork | None = None,
        **options: Any,
    ) -> Tensor:
        """The target for each window's first step, ``[B]``, without gradient.

        Args:
            method: an action-value method of ``torchtrace.returns``, or one for state values:
                ``n_step_return``, ``lambda_return``, ``compound_return`` or ``gae``.
            target_net: maps a batch of observations to action values, or to state values.
            policy: the target policy, from action values (and a mask, if stored) to probabilities.
            online_net: for double Q-learning, the network that picks the actions.
            options: passed to the method. ``sigma`` may be a function of a batch of observations, or
                of observations and actions.
        """
        if getattr(method, "func", method) in _OF_STATE_VALUES:
            return self._state_targets(method, target_net, {"gamma": self.gamma, **options})
        if not callable(method) or getattr(method, "__module__", None) == vtrace.__module__:
            raise TypeError(
                f"method must be one such as returns.q_sigma or returns.lambda_return; got {method!r}"
            )
        path = self.trajectory(target_net, policy, online_net=online_net)
        options = resolve_sigma(options, self.next_obs, self.next_action)
        return method(path, **{"gamma": self.gamma, **options})[:, 0]

    @torch.no_grad()
    def trajectory(
        self, target_net: QNetwork, policy: Policy | None = None, *, online_net: QNetwork | None = None
    ) -> Trajectory:
        """Evaluate the windows, with one forward pass for each network."""
        if (
            self.reward.ndim > 2
            or not isinstance(self.action, Tensor)
            or self.action.ndim > 1
            or self.action.is_floating_point()
        ):
            raise TypeError(
                "action-value methods need index actions and single rewards: use batch.n_step(), or "
                "returns.continuous_retrace"
            )
        next_q = self._action_values(target_net)
        return self.with_values(
            next_q, policy, None if online_net is None else self._action_values(online_net)
        )

    def with_values(
        self, next_q: Tensor, policy: Policy | None = None, online_q: Tensor | None = None
    ) -> Trajectory:
        """``trajectory``, from ``[B, n, actions]`` values of your own, such as a recurrent network's."""
        deciding_q = next_q if online_q is None else online_q
        mask = None if self.next_mask is None else self.next_mask.to(next_q.device)
        return Trajectory(
            reward=self.reward.to(next_q),
            terminated=self.terminated.to(next_q.device),
            truncated=self.truncated.to(next_q.device),
            next_q=next_q,
            next_online_q=online_q,
            next_pi=None if policy is None else probabilities(policy, deciding_q, mask),
            next_action=self.next_action.to(next_q.device),
            next_mu=None if self.next_mu is None else self.next_mu.to(next_q),
            next_mask=mask,
        )

    def to(self, device: torch.device | str) -> "Batch":
        def move(leaf: Any) -> Any:
            return torch.as_tensor(leaf, device=device) if isinstance(leaf, np.ndarray | Tensor) else leaf

        return map_leaves(move, self)

    @torch.no_grad()
    def _state_targets(
        self, method: Callable[..., Tensor], network: QNetwork, options: dict[str, Any]
    ) -> Tensor:
        def as_rewards(values: Tensor) -> Tensor:
            if values[0, 0].numel() != self.reward[0, 0].numel():
                raise ValueError(
                    f"a state-value return needs one value for each reward, but the network gives "
                    f"{list(values.shape[2:])}; for action values, n-step DQN is returns.peng"
                )
            return values.reshape(values.shape[:2] + self.reward.shape[2:])

        values = [as_rewards(self._next_values(network))]
        if getattr(method, "func", method) is gae:
            first = as_rewards(_evaluate(network, self.obs).unsqueeze(1))
            values.insert(0, torch.cat([first, values[0][:, :-1]], 1))
        ends = {
            name: flags.view(flags.shape + (1,) * (self.reward.ndim - 2))
            .expand_as(self.reward)
            .to(values[0].device)
            for name, flags in (("terminated", self.terminated), ("truncated", self.truncated))
        }
        return method(self.reward.to(values[0]), *values, **ends, time_dim=1, **options)[:, 0]

    def _action_values(self, network: QNetwork) -> Tensor:
        values = self._next_values(network)
        if values.ndim != 3:
            raise ValueError(f"the network must return [batch, actions], not {['batch', *values.shape[2:]]}")
        return values

    def _next_values(self, network: QNetwork) -> Tensor:
        """The network's outputs for ``next_obs``, ``[B, n, ...]``."""
        if leaves(self.next_obs)[0].shape[1] != self.terminated.shape[1]:
            raise ValueError("this batch was sampled with last_only=True, which serves only n_step()")
        obs = map_leaves(lambda leaf: leaf.flatten(0, 1), self.next_obs)
        if self.terminated.shape[1] <= _LONGEST_PADDED or not is_readable(self.reward):
            return _evaluate(network, obs).unflatten(0, self.terminated.shape)
        # Much of a batch of long windows is padding, whose values are those of the step before it.
        is_real = self.valid.flatten()
        values = _evaluate(network, map_leaves(lambda leaf: leaf[is_real], obs))
        return values[is_real.cumsum(0) - 1].unflatten(0, self.terminated.shape)


def _valid(ended: Any) -> Any:
    """A step is real unless the one before it ends the window."""
    valid, before = (~ended).reshape(-1), ended.reshape(-1)[:-1]
    valid[1:] = ~before
    valid[:: ended.shape[1]] = True
    return valid.reshape(ended.shape)


def _last_step(leaf: Tensor) -> Tensor:
    return leaf.select(1, -1)


def _evaluate(network: QNetwork, obs: Nest) -> Tensor:
    weight = next(network.parameters(), None) if isinstance(network, torch.nn.Module) else None
    if weight is not None:
        obs = map_leaves(lambda leaf: leaf.to(weight if leaf.is_floating_point() else weight.device), obs)
    values, count = network(obs), len(leaves(obs)[0])
    if values.shape[:1] != (count,):
        raise ValueError(f"for a batch of {count} observations, the network returned {list(values.shape)}")
    # Sums of rewards need more than the half precision that autocast gives.
    return values.to(torch.promote_types(values.dtype, torch.float32))
