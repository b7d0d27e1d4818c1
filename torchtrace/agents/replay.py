"""The forward view: n-step targets from stored steps."""

import copy
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace._nest import leaves, map_leaves
from torchtrace.agents import metrics
from torchtrace.agents.backlog import Backlog
from torchtrace.agents.base import Agent, Setup
from torchtrace.agents.control import Control
from torchtrace.agents.mirror import Mirror
from torchtrace.networks import Model
from torchtrace.policies import select_action
from torchtrace.replay import Batch, NStepReplayBuffer
from torchtrace.returns import Trajectory, importance_weights
from torchtrace.returns.recursion import scan

log = logging.getLogger(__name__)

# A step with no error today may have one tomorrow, so it keeps some chance of being drawn.
_PRIORITY_FLOOR = 1e-3


@dataclass(frozen=True)
class Replay:
    """When to learn from the buffer, and how the target network follows. Periods are in steps."""

    batch_size: int = 64
    update_every: int = 1
    learning_starts: int = 1000
    target_every: int = 100
    target_tau: float = 1.0
    """The share of the way to the online network that each refresh goes; below 1, Polyak averaging."""
    weight_exponent: Scalar = 1.0
    """How fully to correct for prioritised sampling."""


@dataclass(frozen=True)
class Regression:
    """How the network is fitted to its targets."""

    gamma: Scalar = 0.99
    lam: Scalar = 1.0
    double_q: bool = False
    max_grad_norm: Scalar | None = None
    importance_sampling: bool = False
    """For Sarsa and Expected Sarsa: weight each update by its window's whole product of ratios."""


class ReplayAgent(Agent):
    """Acts, stores each step, and fits the Q-network to n-step targets from the buffer.

    With ``replay`` None it is the book's online n-step control: there is no target network, and each
    step is updated once, in order, n steps late or when its episode ends.

    For several environments, build the buffer with ``num_envs`` and ``autoreset_mode="disabled"``.
    """

    def __init__(
        self,
        setup: Setup,
        control: Control,
        optimizer: torch.optim.Optimizer,
        buffer: NStepReplayBuffer,
        regression: Regression,
        replay: Replay | None,
        max_episode_length: int = 10_000,
    ) -> None:
        super().__init__(setup, *metrics.ERRORS, *metrics.BACKUPS)
        self.control, self.optimizer, self.buffer = control, optimizer, buffer
        self.regression, self.replay = regression, replay
        self.target = self.model
        if replay is not None:
            self.target = Model(
                self.model.preprocess, copy.deepcopy(self.model.network).requires_grad_(False)
            )
            self.keep(target=self.target.network)
        # A window is whole once the action after its last step is stored, which takes one more step.
        self._backlog = Backlog(setup.num_envs, buffer.n and buffer.n + 1, max_episode_length)
        self._obs = map_leaves(np.zeros_like, self.inbox.arrays.obs)
        self._action, self._mu = np.zeros(setup.num_envs, np.int64), np.ones(setup.num_envs)
        self._to_store = (self._obs, self._action, self._mu, self.inbox.arrays)
        if buffer.num_envs is None:
            self._to_store = map_leaves(
                lambda array: None if array is None else array[0, ...], self._to_store
            )
        self._warm = np.zeros((), bool)
        self.keep(optimizer=optimizer, buffer=buffer, backlog=self._backlog)
        self.keep(last=(self._obs, self._action, self._mu, self._warm))
        self._act = self.compile(self._choose)
        self._batch: Mirror | None = None
        self._update = self.compile(lambda: self._batch and self._fit(self._batch.tensors))
        if buffer.n is None and self._act.compiled:
            log.warning("With n=inf the windows vary in length, so the updates run eagerly.")

    @property
    def compiled(self) -> bool:
        return super().compiled and self.buffer.n is not None

    def end_episodes(self) -> None:
        for waiting in self._backlog.drain():
            self._learn_in_order(waiting)

    def _respond(self) -> NDArray[Any]:
        last_obs, last_action, last_mu, (obs, mask, reward, terminated, truncated, first) = self._to_store
        before = self.buffer.added
        self.buffer.add(
            last_obs,
            last_action,
            reward,
            obs,
            terminated,
            truncated,
            last_mu,
            next_mask=mask,
            active=np.logical_not(first),
        )
        if self.replay is None or self.buffer.n is None:
            self._follow_episodes(before)
        if self.replay is not None:
            self._replay(self.replay, before, self.buffer.added)
        self._action[:], self._mu[:] = self._act().tolist()
        for held, new in zip(leaves(last_obs), leaves(obs), strict=True):
            held[...] = new
        return self._action

    def _follow_episodes(self, stored: int) -> None:
        """Queue the steps just stored. Online, learn from those that are due; in replay, only limit them."""
        arrays = self.inbox.arrays
        for index, env in enumerate(np.flatnonzero(~arrays.first).tolist(), stored):
            waiting, due = self._backlog.add(
                env, index, ended=arrays.terminated[env] or arrays.truncated[env]
            )
            self._learn_in_order(waiting[:due])

    def _learn_in_order(self, starts: list[int]) -> None:
        if self.replay is None:
            for start in starts:
                self._learn(self.buffer.windows(start))

    def _replay(self, replay: Replay, before: int, after: int) -> None:
        for step in range(max(before + 1, replay.learning_starts), after + 1):
            if step % replay.update_every == 0:
                self._replay_batch(replay)
            if step % replay.target_every == 0:
                self._refresh_target(replay.target_tau)

    def _replay_batch(self, replay: Replay) -> None:
        if self.buffer.priority_exponent is None:
            self._learn(self.buffer.sample_arrays(replay.batch_size))
            return
        batch = self.buffer.sample_arrays(replay.batch_size, weight_exponent=float(replay.weight_exponent))
        td_error = self._learn(batch)
        if not td_error.isfinite().all():
            raise FloatingPointError("a TD error is not finite")
        self.buffer.update_priorities(batch.indices, td_error.abs() + _PRIORITY_FLOOR)

    def _learn(self, batch: Batch) -> Tensor:
        # Torch's optimizers make their state in their first step, which therefore cannot be compiled.
        if not self._warm or self.buffer.n is None:
            self._warm[...] = True
            return self._fit(batch.to(self.device))
        self._batch = self._batch or Mirror(batch, self.device)
        self._batch.put(batch)
        return self._update()

    @torch.no_grad()
    def _refresh_target(self, tau: float) -> None:
        target, online = self.target.network, self.model.network
        torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
        for held, new in zip(target.buffers(), online.buffers(), strict=True):
            held.copy_(new)

    @torch.no_grad()
    def _choose(self) -> Tensor:
        """The actions and their probabilities, in one tensor so that they reach the host in one trip."""
        action, mu = self.control.choose(
            self.model.network(self._perceive()), self.now.mask, self.inbox.noise
        )
        return torch.stack([action.double(), mu.double()])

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
        value = select_action(q, batch.action)
        td_error = target - value
        weights = batch.weights
        if regression.importance_sampling:
            weights = weights * self._importance_weights(path)[:, 0]
        self._descend(0.5 * (weights * td_error.square()).mean())

        ones, every = torch.ones_like(path.reward), torch.ones_like(value, dtype=torch.bool)
        length = scan(ones, regression.lam * backup.carry, ones, stop=path.ended, n=None)[:, 0]
        self.tally.add(
            metrics.errors(td_error, value * unit, every) | metrics.backups(length, every, path, backup.carry)
        )
        return td_error.detach()

    def _importance_weights(self, path: Trajectory) -> Tensor:
        assert path.next_mu is not None
        kind: Any = self.control.method.coefficients.__name__
        return importance_weights(path.taken_probability, path.next_mu, terminated=path.ended, kind=kind)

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
