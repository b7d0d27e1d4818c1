"""Gymnasium set-up. Importing this package registers the textbook tasks."""

import gymnasium as gym

from torchtrace.envs.tensor import TensorEnv

__all__ = ["TensorEnv"]

gym.register("torchtrace/RandomWalk-v0", f"{__name__}.random_walk:RandomWalk")
gym.register("torchtrace/WindyGridworld-v0", f"{__name__}.windy_gridworld:WindyGridworld")
gym.register(
    "torchtrace/StochasticWindyGridworld-v0",
    f"{__name__}.windy_gridworld:WindyGridworld",
    kwargs={"slip": 0.1},
)
gym.register("torchtrace/MountainCliff-v0", f"{__name__}.mountain_cliff:MountainCliff")
