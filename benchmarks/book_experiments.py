"""The random-walk experiments of the book and of De Asis et al., for many runs and settings at once.

Every target comes from ``torchtrace.returns`` and every update from ``TDLambda.rule``. All settings
see the same walks. Runs are sorted by each episode's length, so those still going are a prefix.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchtrace import TDLambda, returns
from torchtrace.envs.random_walk import RandomWalk
from torchtrace.optim.rule import RuleOptions, RuleState, Step

STATES = 21
TRUE_VALUES = torch.tensor(RandomWalk().true_values(np.array([0.5, 0.5]), 1.0)[1]).float()


@dataclass
class Walks:
    """One episode of each run, longest first, padded with the terminal state."""

    runs: Tensor
    state: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor

    def steps(self) -> Iterator[tuple[int, int]]:
        """Each time, with the number of runs that take a step at it."""
        return enumerate([len(self.runs), *(~self.terminated).sum(0).tolist()[:-1]])


def episodes(runs: int, count: int, seed: int) -> Iterator[Walks]:
    env, rng = RandomWalk(), np.random.default_rng(seed)

    def walk() -> Tensor:
        rows, state, ended = [], env.reset()[0], False
        while not ended:
            action = int(rng.random() < 0.5)
            next_state, reward, ended, _, _ = env.step(action)
            rows.append((state, action, int(reward)))
            state = next_state
        return torch.tensor(rows)

    for _ in range(count):
        walks = [walk() for _ in range(runs)]
        order = torch.tensor([len(rows) for rows in walks]).argsort(descending=True)
        state, action, reward = torch.nn.utils.rnn.pad_sequence(walks, batch_first=True)[order].unbind(-1)
        state, action = pad(state, (0, 1)), pad(action, (0, 1))
        yield Walks(order, state, action, reward.float(), state[:, 1:] == 0)


def rms_error(values: Tensor) -> Tensor:
    return (values[..., 1:-1] - TRUE_VALUES).square().mean(-1).sqrt()


def _rule(kind: str, *arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad, td_error, value, next_value, trace, old_value, decay, lr = arguments
    state = RuleState(trace=trace, old_value=old_value)
    step = Step(grad, td_error, decay, value, next_value)
    return TDLambda.rule(step, state, RuleOptions(lr=lr, trace=kind)), state.trace, state.old_value


def batched_rule(kind: str) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The rule over ``[runs, settings]``: a gradient for each run, and a decay and α for each setting."""
    over_settings = torch.vmap(partial(_rule, kind), (None, 0, 0, 0, 0, 0, 0, 0))
    return torch.vmap(over_settings, (0, 0, 0, 0, 0, 0, None, None))


def regress(table: Tensor, features: Tensor, target: Tensor, alpha: Tensor) -> None:
    """One step of each table, ``[runs, settings, size]``, towards its target: the rule with no trace."""
    value = (table @ features[..., None])[..., 0]
    rest = (value, value, torch.zeros_like(table), value, 0 * alpha, alpha)
    table += batched_rule("accumulating")(features, target - value, *rest)[0]


def forward_view(methods: list[Callable[..., Tensor]], alphas: Tensor, runs: int, *, fixed: bool) -> Tensor:
    """Mean error of the first 10 episodes, ``[methods, alphas]``. ``fixed`` makes all targets first."""
    tables, errors = torch.zeros(runs, len(methods), len(alphas), STATES), []
    for walks in episodes(runs, 10, seed=0):
        # A return is linear in the table: that of the rewards, plus that of the features times the table.
        features = one_hot(walks.state, STATES).float()
        rewards = pad(walks.reward[:, None], (0, 0, STATES, 0))
        values = pad(features[:, 1:].mT, (0, 0, 0, 1))
        ends = walks.terminated[:, None].expand_as(rewards)
        parts = torch.stack([method(rewards, values, terminated=ends, gamma=1.0) for method in methods], 1)
        table = tables[walks.runs]
        source = table.clone() if fixed else table
        for t, going in walks.steps():
            part = parts[:going, :, :, t]
            target = (source[:going] @ part[..., :-1, None])[..., 0] + part[..., -1:]
            flat = table[:going].flatten(1, 2)
            regress(flat, features[:going, t], target.flatten(1), alphas.repeat(len(methods)))
        tables[walks.runs] = table
        errors.append(rms_error(tables).mean(0))
    return torch.stack(errors).mean(0)


def backward_view(kind: str, lams: list[float], alphas: Tensor, runs: int) -> Tensor:
    """Mean error of TD(λ) in the first 10 episodes, ``[lams, alphas]``."""
    rule, (decay, lr) = batched_rule(kind), torch.cartesian_prod(torch.tensor(lams), alphas).T
    tables, errors = torch.zeros(runs, len(lr), STATES), []
    for walks in episodes(runs, 10, seed=0):
        features, table = one_hot(walks.state, STATES).float(), tables[walks.runs]
        trace, old = torch.zeros_like(table), torch.zeros(table.shape[:-1])
        for t, going in walks.steps():
            # State 0 stands for both ends, and its value stays 0.
            value, next_value = (table[:going] @ features[:going, t : t + 2].mT).unbind(-1)
            td_error = walks.reward[:going, t, None] + next_value - value
            change, trace, old = rule(
                features[:going, t], td_error, value, next_value, trace[:going], old[:going], decay, lr
            )
            table[:going] += change
        tables[walks.runs] = table
        errors.append(rms_error(tables).mean(0))
    return torch.stack(errors).mean(0).view(len(lams), -1)


def q_sigma(sigmas: list[float], decays: list[float], runs: int, *, form: str, stored: bool) -> Tensor:
    """Error of V̄ after each of 50 episodes at n = 3 and α = 0.4, ``[settings, episodes]``.

    σ is multiplied by its decay after each episode. ``stored`` bootstraps from the values that the
    actions had when they were taken, instead of the current ones.
    """
    n, sigma, errors = 3, torch.tensor(sigmas)[:, None], []
    tables, alpha = torch.zeros(runs, len(sigmas), STATES, 2), torch.full((len(sigmas),), 0.4)
    for walks in episodes(runs, 50, seed=0):
        table, length = tables[walks.runs], walks.reward.shape[1]
        seen = torch.zeros(runs, len(sigmas), length, 2)
        for t, going in walks.steps():
            window = slice(t, min(t + n, length))
            fresh = slice(t + n - 1 if stored and t else t, window.stop)
            states = walks.state[:going, None, 1:, None][:, :, fresh]
            seen[:going, :, fresh] = table[:going].take_along_dim(states, 2)
            next_q = seen[:going, :, window]
            reward, terminated, next_action = (
                column[:going, None, window].expand(next_q.shape[:-1])
                for column in (walks.reward, walks.terminated, walks.action[:, 1:])
            )
            half = torch.full_like(next_q, 0.5)
            ahead = {"next_q": next_q, "next_pi": half, "next_action": next_action, "next_mu": half[..., 0]}
            path = returns.Trajectory(reward=reward, terminated=terminated, **ahead)
            target = returns.q_sigma(path, gamma=1.0, sigma=sigma, form=form)[..., 0]
            features = one_hot(2 * walks.state[:going, t] + walks.action[:going, t], 2 * STATES).float()
            regress(table[:going].flatten(2), features, target, alpha)
        tables[walks.runs], sigma = table, sigma * torch.tensor(decays)[:, None]
        errors.append(rms_error(tables.mean(-1)).mean(0))
    return torch.stack(errors, -1)
