"""Builds the environments and the agent that a config describes."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch

from torchtrace.agents import Agent
from torchtrace.envs.describe import describe
from torchtrace.envs.make import Env, EnvFactory
from torchtrace.options import find_class
from torchtrace.spaces import Task
from torchtrace.training.config import Config


def env_factory(config: Config) -> EnvFactory:
    wrappers = []
    for entry in config.wrappers:
        kwargs = {"_target_": entry} if isinstance(entry, str) else dict(entry)
        wrappers.append(partial(find_class("wrappers", kwargs.pop("_target_", ""), gym.Wrapper), **kwargs))
    return EnvFactory(config.env, config.env_kwargs, wrappers)


def describe_task(config: Config, env: Env) -> Task:
    return describe(env, float64=config.device.partition(":")[0] in ("cpu", "cuda"))


def build_agent(config: Config, task: Task, device: torch.device) -> Agent:
    torch.manual_seed(int(np.random.SeedSequence(config.seed).generate_state(1)[0]))
    return config.agent_class(config, task, device)
