"""Exact expectations over every trajectory of a small stochastic MDP that can terminate."""

import itertools
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from torchtrace import returns

STATES, ACTIONS, GAMMA = 3, 2, 0.9
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.parametrize("n", [1, 2, 3])]


class World:
    """State 3 is terminal. ``states`` and ``actions`` list every sequence of n + 1 of them."""

    def __init__(self, n, *, on_policy=False, greedy=False):
        self.moves = torch.randn(STATES + 1, ACTIONS, STATES + 1).softmax(-1)
        self.rewards = torch.randn(STATES + 1, ACTIONS, STATES + 1)
        self.pi, self.mu = torch.randn(2, STATES + 1, ACTIONS).softmax(-1)
        self.mu = self.pi if on_policy else self.mu
        self.solve()
        for _ in range(10 * greedy):  # policy iteration
            self.pi = torch.eye(ACTIONS)[self.q.argmax(-1)]
            self.solve()

        pairs = itertools.product(range(STATES + 1), range(ACTIONS))
        self.states, self.actions = torch.tensor(list(itertools.product(pairs, repeat=n + 1))).unbind(-1)
        s, a, s2, a2 = self.states[:, :-1], self.actions[:, :-1], self.states[:, 1:], self.actions[:, 1:]
        self.chance = (self.moves[s, a, s2] * self.mu[s2, a2]).prod(-1)
        self.reward, self.ends = self.rewards[s, a, s2], {"terminated": s2 == STATES}
        self.own, self.next = (s, a), (s2, a2)

    def solve(self):
        live = torch.arange(STATES + 1) < STATES
        onward = ((self.moves * live)[..., None] * self.pi).flatten(0, 1).flatten(1)
        expected_reward = (self.moves * self.rewards).sum(-1).flatten()
        self.q = torch.linalg.solve(torch.eye(len(onward)) - GAMMA * onward, expected_reward).view(
            -1, ACTIONS
        )
        self.v = (self.pi * self.q).sum(-1)

    def path(self):
        s2, a2 = self.next
        ahead = {"next_q": self.q[s2], "next_pi": self.pi[s2], "next_action": a2, "next_mu": self.mu[s2, a2]}
        return returns.Trajectory(reward=self.reward, **self.ends, **ahead)

    def mean_by_pair(self, values):
        """The expectation of each window's first entry, given its first state and action."""
        return (self.chance * values[:, 0]).view(STATES + 1, ACTIONS, -1).sum(-1)[:STATES]

    def mean_by_state(self, values):
        return (self.mu[:STATES] * self.mean_by_pair(values)).sum(-1)


CORRECTED = {
    "tree_backup": returns.tree_backup,
    "retrace": returns.retrace,
    **{
        f"{form} σ={sigma} cap={cap}": partial(returns.q_sigma, form=form, sigma=sigma, rho_max=cap)
        for form in ("control_variate", "sampled")
        for sigma, cap in ((0.4, None), (1, None), (1, 0.8))
    },
}


@pytest.mark.parametrize("lam", [1, 0.6])
@pytest.mark.parametrize("name", CORRECTED)
def test_corrected_targets_fix_q_pi(n, name, lam):
    world = World(n)
    assert_close(world.mean_by_pair(CORRECTED[name](world.path(), gamma=GAMMA, lam=lam)), world.q[:STATES])


def test_sigma_may_depend_on_the_action_with_control_variates(n):
    world = World(n)
    target = returns.q_sigma(world.path(), gamma=GAMMA, sigma=torch.rand(STATES + 1, ACTIONS)[world.next])
    assert_close(world.mean_by_pair(target), world.q[:STATES])


def test_watkins_fixes_the_optimal_values(n):
    world = World(n, greedy=True)
    assert_close(world.mean_by_pair(returns.watkins(world.path(), gamma=GAMMA, lam=0.9)), world.q[:STATES])


@pytest.mark.parametrize("kind", ["sarsa", "expected_sarsa"])
def test_weighted_action_value_updates_vanish_at_q_pi_and_unweighted_ones_do_not(n, kind):
    world = World(n)
    error = getattr(returns, kind)(world.path(), gamma=GAMMA) - world.q[world.own]
    weights = returns.importance_weights(world.pi[world.next], world.mu[world.next], **world.ends, kind=kind)
    assert world.mean_by_pair(weights * error).abs().max() < 1e-12
    assert (world.mean_by_pair(error).abs().max() > 1e-3) == (kind == "sarsa" or n > 1)


def test_state_value_targets_fix_v_pi(n):
    world = World(n)
    value, next_value = world.v[world.own[0]], world.v[world.next[0]]
    pi, mu = world.pi[world.own], world.mu[world.own]
    error = returns.n_step_return(world.reward, next_value, **world.ends, gamma=GAMMA) - value
    assert world.mean_by_state(returns.importance_weights(pi, mu, **world.ends) * error).abs().max() < 1e-12
    for c_max in (None, 1.0):
        options = {"gamma": GAMMA, "lam": 0.7, "rho_max": None, "c_max": c_max}
        target = returns.vtrace(world.reward, value, next_value, pi, mu, **world.ends, **options)
        assert_close(world.mean_by_state(target), world.v[:STATES])


def test_the_error_reduction_bound(n):
    world = World(n, on_policy=True)
    for _ in range(20):
        guess = world.v + torch.randn(STATES + 1)
        worst = (guess - world.v)[:STATES].abs().max()
        arguments = {"reward": world.reward, "next_value": guess[world.next[0]], **world.ends, "gamma": GAMMA}
        for target, bound in (
            (returns.n_step_return(**arguments), GAMMA**n),
            (
                returns.compound_return(**arguments, weights={1: 0.25, 9: 0.75}),
                0.25 * GAMMA + 0.75 * GAMMA**n,
            ),
        ):
            assert (world.mean_by_state(target) - world.v[:STATES]).abs().max() <= bound * worst
