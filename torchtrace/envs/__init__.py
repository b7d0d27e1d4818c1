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
gym.register("torchtrace/Baird-v0", f"{__name__}.continuing:Baird")
gym.register("torchtrace/AccessControl-v0", f"{__name__}.continuing:AccessControl")
gym.register("torchtrace/Umbrella-v0", f"{__name__}.delays:Umbrella")
gym.register("torchtrace/DiscountingChain-v0", f"{__name__}.delays:DiscountingChain")
gym.register("torchtrace/MemoryChain-v0", f"{__name__}.delays:MemoryChain")
gym.register(
    "torchtrace/PositionOnlyCartPole-v0", f"{__name__}.delays:PositionOnlyCartPole", max_episode_steps=500
)
