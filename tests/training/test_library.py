"""``torchtrace.train``, its policy, and ``init=``."""

import numpy as np
import pytest
import torch

import torchtrace
from tests import runs
from torchtrace.errors import UsageError
from torchtrace.training.loading import load_policy

CUE = dict(algo="q_lambda", env="tests.cues:Cue-v0", gamma=0, steps=400, net={"hidden": (16,)})


def test_it_makes_the_run_that_the_command_does_and_leaves_the_caller_as_it_was(tmp_path):
    rows, draws = [], torch.get_rng_state()
    options = dict(algo="qsigma", n=np.int64(2), steps=9e1, learning_starts=9, log_every=30, threads=2)
    result = torchtrace.train(**options, evaluation={"times": 1}, out=tmp_path / "a", on_log=rows.append)
    assert (torch.get_num_threads(), torch.get_rng_state().equal(draws)) == (1, True)
    summary = runs.train("n=2 steps=90 learning_starts=9 log_every=30 evaluation.times=1", tmp_path / "b")[1]
    runs.assert_same_run(result.folder, tmp_path / "b")
    assert [row["step"] for row in rows] == [30, 60, 90]
    assert rows[-1]["eval/return"] == result.score == summary["eval_return"]
    assert set().union(*rows) >= {"charts/episodic_return", "losses/td_loss", "charts/epsilon"}
    assert torchtrace.train(resume=result.folder, steps=100).policy.config.steps == 100
    with pytest.raises(UsageError, match="trace: has no effect"):
        torchtrace.train(trace="dutch")


def test_values_are_in_the_environments_units(tmp_path):
    scaled = [{"_target_": "benchmarks.tasks.Scaled", "factor": 1000}]
    policy = torchtrace.train(**CUE, epsilon={"end": 1}, wrappers=scaled, out=tmp_path).policy
    np.testing.assert_allclose(policy.values([[0], [1]]), [[1000, 0], [0, 1000]], atol=30)
    np.testing.assert_allclose(load_policy(tmp_path).values(np.ones(1)), [0, 1000], atol=30)


@pytest.mark.parametrize("algo", ["q_lambda", "dqn"])
def test_init_starts_from_a_runs_weights_and_normalisers(algo, tmp_path):
    first = torchtrace.train(**CUE, env_kwargs={"offset": 50}, out=tmp_path / "a")
    options = CUE | dict(
        algo=algo, env="tests.cues:Cue-v0", steps=2, lr=1e-9, seed=5, env_kwargs={"offset": 50}
    )
    second = torchtrace.train(**options, init=first.folder, out=tmp_path / "b")
    assert second.score == 10
    np.testing.assert_allclose(second.policy.values([51]), first.policy.values([51]), atol=0.03)
    first.folder.rename(tmp_path / "moved")
    assert torchtrace.train(resume=second.folder, steps=4).score == 10


def test_init_sets_the_target_network_too(tmp_path):
    runs.train("algo=q_lambda steps=30 evaluation.episodes=1", tmp_path)
    state = runs.state(runs.build(f"algo=dqn seed=1 init={tmp_path}"))
    torch.testing.assert_close(state.target, runs.saved_state(tmp_path)["agent"]["weights"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [("env=Acrobot-v1", "network does not fit"), ("normalize.rewards=false", "normalisers do not fit")],
)
def test_an_init_that_does_not_fit_is_refused(options, cause, tmp_path):
    runs.train("algo=q_lambda steps=3 evaluation.episodes=1", tmp_path)
    with pytest.raises(UsageError, match=f"^init: the saved {cause}"):
        runs.build(f"algo=q_lambda {options} init={tmp_path}")


@pytest.mark.parametrize("shape", [(8,), (2, 6), (2, 2, 4)])
def test_values_refuses_an_observation_of_another_shape(shape):
    with pytest.raises(ValueError, match="has shape"):
        runs.build("algo=q_lambda").policy().values(np.zeros(shape))
