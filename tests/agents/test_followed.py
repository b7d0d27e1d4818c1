"""Prediction whose policies are functions of the observation, or trained runs."""

import numpy as np
import pytest

from tests import runs
from torchtrace.errors import UsageError
from torchtrace.training.evaluation import true_values

WALK = "algo=td_lambda env_kwargs.states=3 gamma=0.5"
HERE = "tests.parts"


def test_the_values_of_a_function_are_learned_off_policy(tmp_path):
    run, summary = runs.train(f"{WALK} target={HERE}.outward steps=3000", tmp_path)
    # States 1 and 3 leave at once, and state 2 goes right.
    assert true_values(run.agent, run.make_env())[1] == pytest.approx([-1, 0.5, 1])
    np.testing.assert_allclose(run.policy().values(np.arange(1, 4))[:, 0], [-1, 0.5, 1], atol=0.02)
    assert summary["rms_error"] < 0.02


def test_a_trained_run_serves_as_both_policies(tmp_path):
    control = "algo=q_lambda env=torchtrace/RandomWalk-v0 env_kwargs.states=3 steps=400"
    runs.train(control, tmp_path / "a")
    policies = f"behaviour={tmp_path}/a behaviour_epsilon=0.5 target={tmp_path}/a"
    run, _ = runs.train(f"{WALK} {policies} steps=3000", tmp_path / "b")
    np.testing.assert_allclose(run.policy().values(np.arange(1, 4))[:, 0], [0.25, 0.5, 1], atol=0.03)
    with pytest.raises(UsageError, match="spaces do not fit"):
        runs.build(f"algo=td_lambda env=CartPole-v1 target={tmp_path}/a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"behaviour={HERE}.outward behaviour_epsilon=0 target_probs=[0.5,0.5]", "behaviour: must cover"),
        (f"target={HERE}.improper", "target: must give probabilities that sum to 1"),
        ("target=os.getcwd", "not marked"),
        ("behaviour=no/such/run", "behaviour: "),
    ],
)
def test_unfit_policies_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        runs.advance(runs.build(f"{WALK} {options}"), 5)
