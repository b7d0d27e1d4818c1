"""Sampled windows, and the targets that they give under today's network and policy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchtrace._checks import is_readable
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.policies import Policy, probabilities
from torchtrace.returns import Trajectory, n_step_return
from torchtrace.returns.sigma import resolve_sigma

QNetwork = Callable[[Any], Tensor]

_LONGEST_PADDED = 32


class Batch(NamedTuple):
    """B windows of up to n steps. A window that ends early repeats its last step, flagged as an end."""

    obs: Nest
    """The first observation of each window, ``[B, ...]``."""
    action: Tensor
    """The action taken there, ``[B]``."""
    weights: Tensor
    """Importance weights for prioritised sampling, ``[B]``; ones otherwise."""
    indices: Tensor
    """How many steps had been stored before each window's first, ``[B]``."""
    reward: Tensor
    """This field and those below are ``[B, n, ...]``, as in ``returns.Trajectory``."""
    terminated: Tensor
    truncated: Tensor
    next_obs: Nest
    next_action: Tensor
    next_mu: Tensor | None
    next_mask: Tensor | None
    gamma: float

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
            method: one of the action-value methods in ``torchtrace.returns``.
            target_net: maps a batch of observations to action values.
            policy: the target policy, from action values (and a mask, if stored) to probabilities.
            online_net: for double Q-learning, the network that picks the actions.
            options: passed to the method. ``sigma`` may be a function of a batch of observations, or
                of observations and actions.
        """
        if not callable(method) or getattr(method, "__module__", None) == n_step_return.__module__:
            raise TypeError(
                f"method must be an action-value method, such as returns.q_sigma or (for n-step DQN) "
                f"returns.peng; got {method!r}"
            )
        path = self.trajectory(target_net, policy, online_net=online_net)
        options = resolve_sigma(options, self.next_obs, self.next_action)
        return method(path, **{"gamma": self.gamma, **options})[:, 0]

    @torch.no_grad()
    def trajectory(
        self, target_net: QNetwork, policy: Policy | None = None, *, online_net: QNetwork | None = None
    ) -> Trajectory:
        """Evaluate the windows, with one forward pass for each network."""
        next_q = self._action_values(target_net)
        deciding_q = next_q if online_net is None else self._action_values(online_net)
        mask = None if self.next_mask is None else self.next_mask.to(next_q.device)
        return Trajectory(
            reward=self.reward.to(next_q),
            terminated=self.terminated.to(next_q.device),
            truncated=self.truncated.to(next_q.device),
            next_q=next_q,
            next_online_q=None if online_net is None else deciding_q,
            next_pi=None if policy is None else probabilities(policy, deciding_q, mask),
            next_action=self.next_action.to(next_q.device),
            next_mu=None if self.next_mu is None else self.next_mu.to(next_q),
            next_mask=mask,
        )

    def to(self, device: torch.device | str) -> "Batch":
        moves = torch.device(device).type != "cpu"

        def move(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return torch.from_numpy(leaf).to(device) if moves else torch.from_numpy(leaf)
            if isinstance(leaf, dict | tuple):
                return map_leaves(move, leaf)
            return leaf.to(device) if isinstance(leaf, Tensor) else leaf

        return Batch._make(map(move, self))

    def _action_values(self, network: QNetwork) -> Tensor:
        weight = next(network.parameters(), None) if isinstance(network, torch.nn.Module) else None

        # Much of a batch of long windows is padding, whose values are those of the step before it.
        is_long = self.reward.shape[1] > _LONGEST_PADDED and is_readable(self.reward)
        is_real = (
            pad(~(self.terminated | self.truncated)[:, :-1], (1, 0), value=True).flatten()
            if is_long
            else None
        )

        def rows(leaf: Tensor) -> Tensor:
            leaf = leaf.flatten(0, 1) if is_real is None else leaf.flatten(0, 1)[is_real]
            if weight is None:
                return leaf
            return leaf.to(weight) if leaf.is_floating_point() else leaf.to(weight.device)

        obs = map_leaves(rows, self.next_obs)
        values, count = network(obs), len(leaves(obs)[0])
        if values.ndim != 2 or len(values) != count:
            raise ValueError(
                f"the network must return [batch, actions], but for a batch of {count} "
                f"it returned {list(values.shape)}"
            )
        values = values if is_real is None else values[is_real.cumsum(0) - 1]
        # Sums of rewards need more than the half precision that autocast gives.
        return values.unflatten(0, self.reward.shape).to(torch.promote_types(values.dtype, torch.float32))
