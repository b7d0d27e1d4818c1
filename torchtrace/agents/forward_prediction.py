"""Prediction by the forward view: n-step TD and the λ-return algorithms."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace import returns
from torchtrace._nest import Nest, map_leaves
from torchtrace.agents import metrics
from torchtrace.agents.backlog import Backlog
from torchtrace.agents.base import Setup, overwrite
from torchtrace.agents.gradients import stream_gradients
from torchtrace.agents.prediction import PredictionAgent, state_value
from torchtrace.compile import CompiledStep
from torchtrace.optim import TraceOptimizer
from torchtrace.policies import Fixed

ONLINE_LIMIT = 1000
"""The longest episode for the online λ-return: this one already takes half a million updates."""


@dataclass(frozen=True)
class ForwardView:
    """``n`` with ``lam`` None is n-step TD, and with ``lam`` the truncated λ-return.

    With ``n`` None the updates wait for the episode's end: the offline λ-return, or Monte Carlo. With
    ``redo`` they are instead all made again at every step: the online λ-return, quadratic in the
    episode's length. Each state is bootstrapped from the value that it had when it was reached.
    """

    gamma: float
    n: int | None = None
    lam: float | None = None
    redo: bool = False
    max_episode_length: int = 10_000


class ForwardPrediction(PredictionAgent):
    """Makes one update for each step, in order. The optimizer is single-stream, and keeps no trace."""

    def __init__(
        self, setup: Setup, behaviour: Fixed, target: Fixed, optimizer: TraceOptimizer, view: ForwardView
    ) -> None:
        super().__init__(setup, behaviour, target, optimizer)
        self.view = view
        limit = min(view.max_episode_length, ONLINE_LIMIT) if view.redo else view.max_episode_length
        self._backlog = Backlog(setup.num_envs, view.n, limit)
        self._latest = (self._blank_input(), torch.zeros(setup.num_envs, 3))
        self.keep(backlog=self._backlog, latest=self._latest)
        if view.redo:
            optimizer.reset_traces()
            self._episode_start = tuple(tensor.clone() for tensor in self._learned())
            self.keep(episode_start=self._episode_start)
        self._observe, self._update = self.compile(self._look), self.compile(self._fit)
        # Only whole windows have a fixed shape, and each other length would take a trace of its own.
        self._whole_window = CompiledStep(self._targets_and_weights, setup.compile and "tape")

    def end_episodes(self) -> None:
        for waiting in self._backlog.drain():
            self._update_oldest(waiting, 0 if self.view.redo else len(waiting))

    def _respond(self) -> NDArray[Any]:
        inputs, value, action, pi, mu = self._observe()
        arrays, (last_inputs, last_numbers) = self.inbox.arrays, self._latest
        for env, (last, next_value) in enumerate(zip(last_numbers.tolist(), value.tolist(), strict=True)):
            if not arrays.first[env]:
                terminated = bool(arrays.terminated[env])
                row = map_leaves(lambda leaf, env=env: leaf[env : env + 1].clone(), last_inputs)
                step = (row, [float(arrays.reward[env]), *last, next_value, terminated])
                self._learn(env, step, ended=terminated or bool(arrays.truncated[env]))
        overwrite(self._latest, (inputs, torch.stack([value, pi, mu], -1)))
        return action.cpu().numpy()

    def _learn(self, env: int, step: Any, *, ended: bool) -> None:
        waiting, due = self._backlog.add(env, step, ended=ended)
        if self.view.redo:
            due = len(waiting)
            with torch.no_grad():
                learned = self._learned()
                overwrite(*((self._episode_start, learned) if due == 1 else (learned, self._episode_start)))
        self._update_oldest(waiting, due)

    def _update_oldest(self, waiting: list[Any], due: int) -> None:
        if due:
            rows, numbers = zip(*waiting, strict=True)
            targets = self._whole_window if len(waiting) == self.view.n else self._targets_and_weights
            goals = targets(torch.tensor(numbers)).to(self.device)
            for row, goal in zip(rows[:due], goals, strict=False):
                self._update(row, goal)

    def _targets_and_weights(self, numbers: Tensor) -> Tensor:
        reward, value, pi, mu, next_value, terminated = numbers.T
        view, window = self.view, dict[str, Any](terminated=terminated, n=self.view.n)
        if view.lam is None:
            target = returns.n_step_return(reward, next_value, gamma=view.gamma, **window)
            return torch.stack([target, returns.importance_weights(pi, mu, **window)], -1)
        target = returns.vtrace(
            reward,
            value,
            next_value,
            pi,
            mu,
            gamma=view.gamma,
            lam=view.lam,
            rho_max=None,
            c_max=None,
            **window,
        )
        return torch.stack([target, torch.ones_like(target)], -1)

    def _fit(self, inputs: Nest, goal: Tensor) -> None:
        target, weight = goal
        value, grads = stream_gradients(self.model.network, state_value, inputs)
        self.optimizer.step(td_error=weight * (target - value), done=True, grads=grads)
        self.tally.add(metrics.errors(target - value, value, torch.ones_like(value, dtype=torch.bool)))

    def _learned(self) -> tuple[Tensor, ...]:
        """All that an update changes."""
        state = [
            t for entry in self.optimizer.state.values() for t in entry.values() if t.is_floating_point()
        ]
        return tuple(tensor.detach() for tensor in (*self.model.parameters(), *state))
