import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from tests import runs
from torchtrace.nets.features import OneHot, Tiles
from torchtrace.spaces import Field


def make(name):
    return gym.make(f"torchtrace.envs:torchtrace/{name}-v0").unwrapped


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["RandomWalk", "WindyGridworld", "StochasticWindyGridworld", "MountainCliff"]
)
def test_gymnasium_accepts_the_task(name):
    check_env(make(name), skip_render_check=True)


def test_the_walk_has_the_books_values():
    states, values = make("RandomWalk").true_values([0.5, 0.5], 1.0)
    np.testing.assert_allclose(values, states / 10 - 1, atol=1e-12)


def test_the_books_route_crosses_the_wind_in_fifteen_steps():
    env = make("WindyGridworld")
    env.reset()
    assert [env.step(action)[2] for action in [1] * 9 + [2] * 4 + [3] * 2] == [False] * 14 + [True]


def test_the_stochastic_gridworld_slips_one_step_in_ten():
    env = make("StochasticWindyGridworld")
    env.reset(seed=0)
    arrivals = [env.reset() and env.step(1)[0] for _ in range(4000)]
    assert np.mean(np.array(arrivals) != 31) == pytest.approx(0.1 * 7 / 8, abs=0.015)


def test_the_cliff_costs_100_and_the_episode_goes_on():
    env = make("MountainCliff")
    env.reset(seed=0)
    env.state = np.array([-1.19, -0.05])
    obs, reward, terminated, truncated, _ = env.step(0)
    assert (reward, terminated, truncated, obs[1]) == (-100, False, False, 0)
    assert -0.6 <= obs[0] <= -0.4


def test_tiles_are_shared_in_proportion_to_closeness():
    tiles = Tiles(Field(np.array([0.0, -1]), np.array([8.0, 1])), tilings=8, tiles=8)
    features = tiles(torch.tensor([[3.01, 0], [3.26, 0], [3.51, 0], [4.01, 0], [8, 1], [99, 9]]))
    assert features.sum(-1).tolist() == [8] * 6
    assert (features[:4] @ features[0]).tolist() == [8, 6, 4, 0]
    assert torch.equal(features[4], features[5])


def test_one_hot_gives_each_entry_its_own_classes():
    one_hot = OneHot(Field(np.array([1, 0]), np.array([2, 2]), categorical=True))
    assert one_hot(torch.tensor([[1, 0], [0, 2]])).tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


def test_prediction_reports_its_error_against_the_target_policys_values(tmp_path):
    options = "algo=td_lambda +env_kwargs.states=3 target_probs=[0.2,0.8] steps=1500 lam=0.4 lr=0.1"
    _, summary = runs.train(options, tmp_path)
    assert "eval_return" not in summary
    assert 0 < summary["rms_error"] < 0.1
