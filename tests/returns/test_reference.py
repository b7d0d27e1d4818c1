"""Stored cases. Each names its source: a function of rlax (Google DeepMind, Apache 2.0) or a plain sum."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from torchtrace import TDLambda, returns

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())
pytestmark = pytest.mark.usefixtures("float64")

ACTION_VALUE_KINDS = {
    "n_step_sarsa": (returns.sarsa, {}),
    "sarsa_lambda": (returns.sarsa, {}),
    "n_step_expected_sarsa": (returns.expected_sarsa, {}),
    "peng_q_lambda": (returns.peng, {}),
    "n_step_tree_backup": (returns.tree_backup, {}),
    "tree_backup_lambda": (returns.tree_backup, {}),
    "retrace": (returns.retrace, {}),
    "importance_sampling": (returns.q_sigma, {"sigma": 1.0}),
    "watkins_q_lambda": (returns.watkins, {}),
    "q_sigma": (returns.q_sigma, {}),
    "q_sigma_sampled": (returns.q_sigma, {"form": "sampled"}),
}
STATE_VALUE_KINDS = {
    "discounted_return": returns.n_step_return,
    "n_step_return": returns.n_step_return,
    "lambda_return": returns.lambda_return,
    "truncated_lambda_return": returns.lambda_return,
}


def cases(*kinds):
    chosen = [case for case in CASES if case["kind"] in kinds]
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


def tensors(case, *names):
    return [torch.tensor(case[name]) for name in names]


def parameters(case):
    return {k: torch.tensor(v[1:]) if isinstance(v, list) else v for k, v in case["params"].items()}


def assert_matches(result, case):
    assert_close(result, torch.tensor(case["target"]), rtol=0, atol=1e-10)


@cases(*ACTION_VALUE_KINDS)
def test_action_value_targets(case):
    reward, terminated, q, pi, action, mu = tensors(case, "reward", "terminated", "q", "pi", "action", "mu")
    path = returns.Trajectory(
        reward=reward,
        terminated=terminated,
        next_q=q[1:],
        next_pi=pi[1:],
        next_action=action[1:],
        next_mu=mu[1:],
    )
    method, options = ACTION_VALUE_KINDS[case["kind"]]
    assert_matches(method(path, gamma=case["gamma"], **options, **parameters(case)), case)


@cases(*STATE_VALUE_KINDS)
def test_state_value_targets(case):
    reward, terminated, v = tensors(case, "reward", "terminated", "v")
    method = STATE_VALUE_KINDS[case["kind"]]
    assert_matches(
        method(reward, v[1:], terminated=terminated, gamma=case["gamma"], **parameters(case)), case
    )


@cases("true_online_td_lambda")
def test_true_online_weights(case):
    features, weights = tensors(case, "features", "w0")
    optimizer = TDLambda([weights.requires_grad_()], case["alpha"], case["gamma"], case["lam"], "dutch")
    history = []
    for now, following, reward in zip(features, features[1:], case["reward"], strict=False):
        next_value = weights @ following
        optimizer.zero_grad()
        optimizer.td_loss(
            weights @ now, reward + case["gamma"] * next_value, next_value=next_value
        ).backward()
        optimizer.step()
        history.append(weights.detach().clone())
    assert_matches(torch.stack(history), case)


@cases("gae")
def test_advantages(case):
    reward, terminated, v = tensors(case, "reward", "terminated", "v")
    assert_matches(
        returns.gae(reward, v[:-1], v[1:], terminated=terminated, gamma=case["gamma"], **parameters(case)),
        case,
    )


def taken_probabilities(case):
    pi, action, mu = tensors(case, "pi", "action", "mu")
    return pi[range(len(action)), action], mu


@cases("vtrace")
def test_vtrace(case):
    reward, terminated, v = tensors(case, "reward", "terminated", "v")
    pi, mu = taken_probabilities(case)
    options = {"terminated": terminated, "gamma": case["gamma"], **parameters(case)}
    assert_matches(returns.vtrace(reward, v[:-1], v[1:], pi[:-1], mu[:-1], **options), case)


@cases("importance_weight_v", "importance_weight_q")
def test_importance_weights(case):
    pi, mu = taken_probabilities(case)
    kind, steps = ("state", slice(-1)) if case["kind"].endswith("v") else ("sarsa", slice(1, None))
    options = {"terminated": torch.tensor(case["terminated"]), "kind": kind, **parameters(case)}
    assert_matches(returns.importance_weights(pi[steps], mu[steps], **options), case)


def test_every_kind_of_case_is_run():
    others = {"true_online_td_lambda", "gae", "vtrace", "importance_weight_v", "importance_weight_q"}
    assert {case["kind"] for case in CASES} == {*ACTION_VALUE_KINDS, *STATE_VALUE_KINDS, *others}
