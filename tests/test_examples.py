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
}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "own_task")
)
def test_example(name):
    steps, low, high = EXPECTED[name]
    assert low < runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](steps) < high
