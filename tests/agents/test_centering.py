"""Reward centering, against the book's differential Sarsa and on tasks whose reward rate is known."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests import runs
from torchtrace.envs.continuing import AccessControl
from torchtrace.errors import UsageError

QUEUE = "env=torchtrace/AccessControl-v0 centering=true"
AGENTS = [
    "sarsa_lambda",
    "qrc_lambda",
    "actor_critic",
    "td_lambda",
    "tdrc_lambda",
    "emphatic_td",
    "nstep_td",
    "lambda_return form=truncated",
    "qsigma learning_starts=9 batch_size=4",
    "qsigma online=true",
    "pqn num_envs=2 rollout=4",
]


@pytest.mark.usefixtures("float64")
def test_differential_sarsa_lambda_follows_its_equations():
    settings = "gamma=1 lam=0.6 lr=0.1 lr_final=1 centering_rate=0.05 net=linear optimizer=td_lambda"
    run = runs.start(f"algo=sarsa_lambda {QUEUE} {settings}")
    q, trace, rate, filled, now = np.zeros((44, 2)), np.zeros((44, 2)), 0, 0, run.envs.timestep
    run.advance(0)
    for step in range(1, 80):
        taken = now.obs.item(), run.learner.actions.item()
        run.advance(step)
        error = now.reward.item() - rate + q[now.obs.item(), run.learner.actions.item()] - q[taken]
        filled += 0.05 * (1 - filled)
        rate, error = rate + 0.05 / filled * error, error - 0.05 / filled * error
        trace *= 0.6
        trace[taken] += 1
        q += 0.1 * error * trace
    np.testing.assert_allclose(runs.values(run, torch.arange(44)), q, atol=1e-10)
    assert run.learner.metrics()["charts/reward_rate_estimate"] == pytest.approx(rate)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("algo", AGENTS)
def test_a_shift_of_the_rewards_moves_only_the_rate(algo):
    plain, shifted = (runs.build(f"algo={algo} {QUEUE} env_kwargs.shift={shift}") for shift in (0, 8))
    assert runs.advance(plain, 50) == runs.advance(shifted, 50)
    assert_close(runs.weights(plain), runs.weights(shifted), rtol=0, atol=1e-5)
    before, after = (run.learner.metrics() for run in (plain, shifted))
    for tag in ("charts/reward_rate", "charts/reward_rate_estimate"):
        assert after[tag] - before[tag] == pytest.approx(8)


def test_a_rollout_learns_the_rate_from_its_mean_error():
    run = runs.build(f"algo=pqn {QUEUE} net=linear num_envs=2 rollout=8")
    runs.advance(run, 16)
    rewards = runs.state(run).steps["reward"][2:]  # the table's values were all 0
    assert run.learner.metrics()["charts/reward_rate_estimate"] == pytest.approx(float(rewards.mean()))
    assert rewards.any()


def test_a_task_that_terminates_is_refused(tmp_path):
    with pytest.raises(UsageError, match="centering: an episode has terminated"):
        runs.train("algo=sarsa_lambda centering=true steps=200", tmp_path)


def test_a_continuing_task_is_scored_by_its_reward_rate(tmp_path):
    options = "algo=sarsa_lambda env=tests.tasks:Treadmill-v0 centering=true gamma=1 steps=50"
    assert runs.train(f"{options} evaluation.max_steps=30", tmp_path)[1]["reward_rate"] == 1


def test_a_random_policy_earns_what_value_iteration_says():
    env, rng = AccessControl(), np.random.default_rng(0)
    env.reset(seed=0)
    assert np.mean([env.step(a)[1] for a in rng.integers(2, size=8000)]) == pytest.approx(1.6982, abs=0.07)
