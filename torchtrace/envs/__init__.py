"""Gymnasium set-up."""

from torchtrace.envs.describe import describe
from torchtrace.envs.make import EnvFactory
from torchtrace.envs.runners import Episode, SingleEnv

__all__ = ["EnvFactory", "Episode", "SingleEnv", "describe"]
