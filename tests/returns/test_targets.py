import dataclasses
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import oracles
from torchtrace import EpsilonGreedy, Greedy, returns

METHODS = {
    **{name: getattr(returns, name) for name in ("sarsa", "expected_sarsa", "tree_backup", "retrace")},
    **{name: getattr(returns, name) for name in ("watkins", "peng")},
    **{form: partial(returns.q_sigma, form=form, sigma=0.3) for form in ("control_variate", "sampled")},
}
seeds, lengths, horizons = st.integers(0, 2**32), st.integers(1, 14), st.none() | st.integers(1, 16)


def random_moves(seed, length):
    rng = np.random.default_rng(seed)
    return [
        oracles.Move(
            *(rng.normal(), bool(rng.random() < 0.12), bool(rng.random() < 0.12)),
            *(rng.integers(-3, 3, 3).astype(float), rng.dirichlet(np.ones(3)), int(rng.integers(3))),
            *rng.uniform(0.1, 1, 4),
        )
        for _ in range(length)
    ]


def column(moves, name):
    return torch.tensor(np.array([getattr(move, name) for move in moves]))


def as_path(moves):
    plain = {name: column(moves, name) for name in ("reward", "terminated", "truncated")}
    ahead = {f"next_{name}": column(moves, name) for name in ("q", "pi", "action", "mu")}
    return returns.Trajectory(**plain, **ahead)


@pytest.mark.parametrize("name", METHODS)
@given(seeds, lengths, horizons)
def test_methods_equal_their_textbook_recursions(name, seed, length, n):
    moves = random_moves(seed, length)
    options = {"sigma": column(moves, "sigma"), "rho_max": 1.5} if isinstance(METHODS[name], partial) else {}
    result = METHODS[name](
        as_path(moves), gamma=column(moves, "gamma"), lam=column(moves, "lam"), n=n, **options
    )
    expected = [oracles.action_value_return(name, moves[t : t + (n or length)], 1.5) for t in range(length)]
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10)


@given(seeds, lengths, horizons, st.floats(0, 1))
def test_lambda_return_is_the_weighted_mean_of_n_step_returns(seed, length, n, lam):
    reward, value = np.random.default_rng(seed).normal(size=(2, length))
    ends = torch.zeros(length, dtype=torch.bool)
    result = returns.lambda_return(
        torch.tensor(reward), torch.tensor(value), terminated=ends, gamma=0.9, lam=lam, n=n
    )
    windows = [slice(t, t + (n or length)) for t in range(length)]
    expected = [oracles.truncated_lambda_return(reward[w], value[w], 0.9, lam) for w in windows]
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", METHODS)
@given(seeds, horizons)
def test_what_follows_an_end_is_never_read(name, seed, n):
    path = as_path(random_moves(seed, 12))
    dead = path.terminated[:, None]
    spoiled = dataclasses.replace(
        path,
        next_q=path.next_q.masked_fill(dead, math.nan),
        next_pi=path.next_pi.masked_fill(dead, math.nan),
        next_action=path.next_action.masked_fill(path.ended, -7),
        next_mu=path.next_mu.masked_fill(path.ended, 0),
    )
    assert_close(METHODS[name](spoiled, gamma=0.9, n=n), METHODS[name](path, gamma=0.9, n=n))


@pytest.mark.parametrize("name", METHODS)
def test_leading_dimensions_are_independent_and_results_have_no_gradient(name):
    paths = [as_path(random_moves(seed, 7)) for seed in range(6)]
    names = [
        field.name for field in dataclasses.fields(paths[0]) if getattr(paths[0], field.name) is not None
    ]
    fields = {
        key: torch.stack([getattr(p, key) for p in paths]).unflatten(0, (2, 3))
        for key in names
        if key != "time_dim"
    }
    for key in ("reward", "next_q", "next_pi"):
        fields[key].requires_grad_()
    result = METHODS[name](returns.Trajectory(**fields), gamma=0.9, n=3)
    assert not result.requires_grad
    assert_close(result.flatten(0, 1), torch.stack([METHODS[name](p, gamma=0.9, n=3) for p in paths]))


@given(seeds, horizons)
def test_the_ends_of_sigma(seed, n):
    path = as_path(random_moves(seed, 10))
    for form in ("control_variate", "sampled"):
        assert_close(
            returns.q_sigma(path, gamma=0.9, n=n, sigma=0, form=form),
            returns.tree_backup(path, gamma=0.9, n=n),
        )
    on_policy = dataclasses.replace(path, next_mu=path.next_pi.gather(-1, path.next_action[:, None])[:, 0])
    sampled = returns.q_sigma(on_policy, gamma=0.9, n=n, sigma=1, form="sampled")
    assert_close(sampled, returns.sarsa(path, gamma=0.9, n=n))


def flags(*values):
    return torch.tensor(values, dtype=torch.bool)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(1, 0, [5, 6, 8, 8]), (1, 1, [5, 6, 8, 8]), (0, 1, [5, 8, 12, 16])],
)
@pytest.mark.parametrize("later", [1000.0, math.nan])
def test_termination_and_time_limit(terminated, truncated, expected, later):
    result = returns.n_step_return(
        torch.tensor([1.0, 2, 4, 8, 100, 100]),
        torch.tensor([16.0, 16, 16, 16, later, later]),
        terminated=flags(0, 0, 0, terminated, 0, 0),
        truncated=flags(0, 0, 0, truncated, 0, 0),
        gamma=0.5,
        n=3,
    )
    assert result[:4].tolist() == expected


@pytest.mark.parametrize(("terminated", "expected"), [(1, 1), (0, 3)])
def test_lambda_stops_at_an_end(terminated, expected):
    ends = {"terminated": flags(terminated, 1), "truncated": flags(1 - terminated, 0)}
    result = returns.lambda_return(
        torch.tensor([1.0, 100]), torch.tensor([4.0, 0]), **ends, gamma=0.5, lam=0.5
    )
    assert result[0] == expected


def test_lambda_weights_are_not_off_by_one():
    result = returns.lambda_return(
        torch.zeros(3), torch.tensor([2.0, 4, 32]), terminated=flags(0, 0, 0), gamma=0.5, lam=0.75
    )
    assert result.tolist() == [2.6875, 6.5, 16]


def two_steps(**changes):
    fields = {
        "reward": torch.tensor([1.0, 2]),
        "terminated": flags(0, 0),
        "next_q": torch.tensor([[4.0, 8], [8, 16]]),
        "next_pi": torch.tensor([[0.25, 0.75]] * 2),
        "next_action": torch.tensor([0, 1]),
        "next_mu": torch.tensor([0.5, 0.5]),
    }
    return returns.Trajectory(**{**fields, **changes})


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (returns.sarsa, {}, 6),
        (returns.tree_backup, {}, 5.125),
        (returns.q_sigma, {"sigma": 0.5}, 5.4375),
        (returns.q_sigma, {"sigma": 1}, 5.75),
        (returns.retrace, {}, 5.75),
    ],
)
def test_ratios_belong_to_the_next_action(method, options, expected):
    assert method(two_steps(), gamma=0.5, n=2, **options)[0] == expected


@pytest.mark.parametrize("forbidden", [100, -math.inf])
def test_masked_actions_count_for_nothing(forbidden):
    q, mask = torch.tensor([[2.0, forbidden, 4]]), torch.tensor([[1, 0, 1]])
    path = partial(returns.Trajectory, reward=torch.ones(1), terminated=flags(0), next_q=q, next_mask=mask)
    assert returns.peng(path(), gamma=0.5) == 3
    assert returns.expected_sarsa(path(next_pi=Greedy()(q, mask)), gamma=0.5) == 3
    assert returns.expected_sarsa(path(next_pi=EpsilonGreedy(1)(q, mask)), gamma=0.5) == 2.5
    assert returns.expected_sarsa(path(next_pi=torch.full((1, 3), 1 / 3)), gamma=0.5) == 2.5


def test_windows_stay_exact_in_float32_beside_huge_values():
    reward, value = torch.ones(5000), torch.zeros(5000)
    value[0::2] = 1e9
    result = returns.n_step_return(reward, value, terminated=torch.zeros(5000), gamma=1.0, n=4)
    assert result[0:-4:2].tolist() == [4.0] * 2498


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"next_mu": None}, {}, "needs next_mu"),
        ({"next_mu": torch.tensor([0, 0.5])}, {}, "next_mu must be positive"),
        ({"next_mu": torch.ones(2, 1)}, {}, "next_mu has shape"),
        ({"next_pi": torch.ones(2, 2)}, {}, "sum to 1"),
        ({}, {"sigma": 2}, "sigma must be between"),
        ({}, {"sigma": torch.zeros(2, 1)}, "sigma has shape"),
        ({}, {"gamma": math.nan}, "gamma must be between"),
        ({}, {"n": 0}, "n must be"),
        ({}, {"n": 2.5}, "n must be"),
        ({}, {"form": "other"}, "form must be"),
    ],
)
def test_bad_input_names_its_cause(changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        returns.q_sigma(two_steps(**changes), **{"gamma": 0.9, "sigma": 0.5, **options})


def test_compound_returns_are_weighted_means():
    arguments = {"terminated": flags(0, 0, 0, 1), "gamma": 0.5}
    reward, value = torch.tensor([1.0, 2, 4, 8]), torch.full((4,), 16.0)
    assert returns.compound_return(reward, value, **arguments, weights={2: 0.5, 4: 0.5})[0] == (6 + 4) / 2
    with pytest.raises(ValueError, match="sum to 1"):
        returns.compound_return(reward, value, **arguments, weights={2: 0.5, 4: 0.6})


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("state", [6, 15, 5, 0, 7]), ("sarsa", [6, 3, 1, 0, 7]), ("expected_sarsa", [2, 3, 1, 0, 1])],
)
def test_importance_weights_stop_at_a_time_limit_and_survive_a_zero(kind, expected):
    ends = {"terminated": flags(0, 0, 0, 0, 0), "truncated": flags(0, 0, 1, 0, 0)}
    pi, mu = torch.tensor([2.0, 3, 5, 0, 7]) / 8, torch.full((5,), 1 / 8)
    assert returns.importance_weights(pi, mu, **ends, n=2, kind=kind).tolist() == expected
