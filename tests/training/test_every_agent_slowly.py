"""Each kind of agent, compiled, and as a real process that is killed. The tests of one share its build."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests import runs

ROOT = Path(__file__).parents[2]
LOTTERY = "env=tests.tasks:Lottery-v0"
DROPOUT = "algo=dqn learning_starts=20 batch_size=8 net=tests.parts.Dropping"
AGENTS = [
    f"algo=qsigma learning_starts=20 batch_size=8 prioritized=true double_q=true num_envs=3 {LOTTERY}",
    "algo=sarsa online=true",
    "algo=qrc_lambda net=rtu net.hidden=[8] net.units=4",
    "algo=pqn num_envs=2 rollout=4 batch_size=4 epochs=2 net.hidden=[8]",
    "algo=q_lambda optimizer=intentional num_envs=2 vectorization=async",
    "algo=actor_critic env=Pendulum-v1 +env_kwargs.max_episode_steps=25",
    f"algo=actor_critic preset=minatar {LOTTERY} +env_kwargs.space=minatar",
    "algo=examples.gated.AdvantageLearning optimizer=examples.gated.BoundedTD",
    *(
        f"algo={name}"
        for name in ("td_lambda trace=dutch", "nstep_td", "lambda_return form=online +env_kwargs.states=5")
    ),
]
pytestmark = pytest.mark.slow


def each_of(agents):
    return pytest.mark.parametrize(
        "options", [pytest.param(a, marks=pytest.mark.xdist_group(a.split()[0])) for a in agents]
    )


@each_of(AGENTS)
def test_compiled_equals_eager(options):
    results, has_twin = [], LOTTERY not in options and "async" not in options
    for mode in ("true", "eager"):
        run = runs.build(f"{options} compile={mode} tensor_env={has_twin}")
        runs.advance(run, 40)
        run.envs.close()
        results.append(runs.weights(run))
    assert_close(*results, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("options", ["algo=pqn", "algo=q_lambda num_envs=32 steps=1e6"])
def test_many_compiled_environments_learn_cartpole_by_default(options, tmp_path):
    assert runs.train(f"{options} evaluation.times=1", tmp_path)[1]["eval_return"] > 300


@each_of([*AGENTS, DROPOUT])
def test_a_kill_at_a_random_moment_changes_nothing(options, tmp_path):
    options += " compile=true steps=20_000 checkpoint_every=400"
    options += " evaluation.times=10 evaluation.episodes=1 log_every=25"
    assert runs.train(options, tmp_path / "whole")[1]["compiled"]
    killed = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, "train.py", *options.split(), f"out={killed}"], cwd=ROOT)
    while not (killed / "checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.002)
    time.sleep(random.Random(options).uniform(0, 0.03))
    process.kill()
    process.wait()
    assert not (killed / "summary.json").exists()
    runs.resume(killed)
    runs.assert_same_run(tmp_path / "whole", killed)
