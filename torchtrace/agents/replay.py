"""The forward view: n-step targets from stored steps."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace._nest import leaves, map_leaves
from torchtrace.agents import metrics
from torchtrace.agents.base import Agent, Setup
from torchtrace.agents.control import Control
from torchtrace.networks import Model
from torchtrace.replay import Batch, NStepReplayBuffer
from torchtrace.returns.recursion import scan


@dataclass(frozen=True)
class Replay:
    """When to learn from the buffer, and how the target network follows. Periods are in steps."""

    batch_size: int = 64
    update_every: int = 1
    learning_starts: int = 1000
    target_every: int = 100
    target_tau: float = 1.0
    """The share of the way to the online network that each refresh goes; below 1, Polyak averaging."""


@dataclass(frozen=True)
class Regression:
    """How the network is fitted to its targets."""

    gamma: Scalar = 0.99
    lam: Scalar = 1.0
    double_q: bool = False
    max_grad_norm: Scalar | None = None


class ReplayAgent(Agent):
    """Acts, stores each step, and fits the Q-network to n-step targets from the buffer.

    For several environments, build the buffer with ``num_envs`` and ``autoreset_mode="disabled"``.
    """

    def __init__(
        self,
        setup: Setup,
        control: Control,
        optimizer: torch.optim.Optimizer,
        buffer: NStepReplayBuffer,
        regression: Regression,
        replay: Replay,
    ) -> None:
        super().__init__(setup, *metrics.ERRORS, *metrics.BACKUPS)
        self.control, self.optimizer, self.buffer = control, optimizer, buffer
        self.regression, self.replay = regression, replay
        self.target = Model(self.model.preprocess, copy.deepcopy(self.model.network).requires_grad_(False))
        self._obs = map_leaves(np.zeros_like, self.inbox.arrays.obs)
        self._action, self._mu = np.zeros(setup.num_envs, np.int64), np.ones(setup.num_envs)
        self._to_store = (self._obs, self._action, self._mu, self.inbox.arrays)
        if buffer.num_envs is None:
            self._to_store = map_leaves(
                lambda array: None if array is None else array[0, ...], self._to_store
            )
        self._updates = np.zeros((), np.int64)
        self.keep(optimizer=optimizer, buffer=buffer, target=self.target.network)
        self.keep(last=(self._obs, self._action, self._mu, self._updates))
        self._act, self._update = self.compile(self._choose), self.compile(self._fit)

    def _respond(self) -> NDArray[Any]:
        last_obs, last_action, last_mu, (obs, mask, reward, terminated, truncated, first) = self._to_store
        before = self.buffer.added
        self.buffer.add(
            last_obs, last_action, reward, obs, terminated, truncated, last_mu, next_mask=mask, active=~first
        )
        self._replay(before, self.buffer.added)
        action, mu = self._act()
        self._action[:], self._mu[:] = action.numpy(force=True), mu.numpy(force=True)
        for held, new in zip(leaves(last_obs), leaves(obs), strict=True):
            held[...] = new
        return self._action

    def _replay(self, before: int, after: int) -> None:
        replay = self.replay
        for step in range(max(before + 1, replay.learning_starts), after + 1):
            if step % replay.update_every == 0:
                self._learn(self.buffer.sample(replay.batch_size))
            if step % replay.target_every == 0:
                self._refresh_target(replay.target_tau)

    def _learn(self, batch: Batch) -> Tensor:
        if self.device != self.buffer.device:
            batch = batch.to(self.device)
        self._updates += 1
        # Torch's optimizers make their state in their first step, which therefore cannot be compiled.
        return self._update(batch) if self._updates > 1 else self._fit(batch)

    @torch.no_grad()
    def _refresh_target(self, tau: float) -> None:
        target, online = self.target.network, self.model.network
        torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
        for held, new in zip(target.buffers(), online.buffers(), strict=True):
            held.copy_(new)

    @torch.no_grad()
    def _choose(self) -> tuple[Tensor, Tensor]:
        return self.control.choose(self.model.network(self._perceive()), self.now.mask, self.inbox.noise)

    def _fit(self, batch: Batch) -> Tensor:
        """One gradient step towards the batch's targets. Returns the TD errors."""
        regression, unit = self.regression, self._reward_unit()
        batch = batch._replace(reward=batch.reward / unit)
        path = batch.trajectory(
            self.target, self.control.target, online_net=self.model if regression.double_q else None
        )
        backup = self.control.backup(path, batch.next_obs, batch.next_action)
        target = path.returns(backup, gamma=regression.gamma, lam=regression.lam, n=None)[:, 0]
        # Dropout and batch statistics belong to the regression, not to acting or to the targets.
        q = self.model.train()(batch.obs)
        self.model.eval()
        taken = torch.arange(q.shape[-1], device=q.device) == batch.action.unsqueeze(-1)
        value = torch.where(taken, q, 0).sum(-1)
        td_error = target - value
        self._descend(0.5 * (batch.weights * td_error.square()).mean())

        ones, every = torch.ones_like(path.reward), torch.ones_like(value, dtype=torch.bool)
        length = scan(ones, regression.lam * backup.carry, ones, stop=path.ended, n=None)[:, 0]
        self.tally.add(
            metrics.errors(td_error, value * unit, every) | metrics.backups(length, every, path, backup.carry)
        )
        return td_error.detach()

    def _descend(self, loss: Tensor) -> None:
        params = [p for p in self.model.parameters() if p.requires_grad]
        grads = torch.autograd.grad(loss, params, materialize_grads=True)
        if self.regression.max_grad_norm is not None:
            norm = torch.nn.utils.get_total_norm(grads, foreach=False)
            shrink = (self.regression.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            grads = tuple(grad * shrink for grad in grads)
        try:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            self.optimizer.step()
        finally:
            # If tracing fails midway, its stand-in gradients must not stay on the weights.
            for param in params:
                param.grad = None
