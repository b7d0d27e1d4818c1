"""Each example runs, and learns. A random policy lasts about 22 steps on CartPole."""

import math
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "q_learning_adam": (500, 8, math.inf),  # the starting point, which need only run
    "sarsa_lambda": (5000, 75, math.inf),
    "compiled_step": (5000, 75, math.inf),
    "vector_actor_critic": (1200, 75, math.inf),
    "frozen_encoder": (4000, 75, math.inf),
    "dqn_with_q_sigma": (4000, 75, math.inf),
    "lightning_module": (1000, 0, 0.15),
    "time_series": (2000, 0.8, 1),
    "n_step_td3": (800, -2000, 0),  # the slow test trains it in full
    "quantile_dqn": (3000, 60, math.inf),
    "sb3_tree_backup": (4000, 60, math.inf),
    "ppo_with_gae": (8000, 60, math.inf),
    "general_value_functions": (1500, -math.inf, 0.01),
    "minari_evaluation": (1000, -math.inf, 0.02),
}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "own_task")
)
def test_example(name):
    steps, low, high = EXPECTED[name]
    assert low < runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](steps) < high


@pytest.mark.slow
def test_td3_swings_the_pendulum_up():
    assert runpy.run_path(str(EXAMPLES / "n_step_td3.py"))["main"](10_000) > -400
