"""Builds the environments and the agent that a config describes."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch

from torchtrace.agents import Agent, Prediction
from torchtrace.envs.describe import describe
from torchtrace.envs.feedback import Feedback
from torchtrace.envs.make import Env, EnvFactory
from torchtrace.envs.tensor import TensorEnv
from torchtrace.envs.tensor_group import TensorGroup
from torchtrace.envs.twins import NoTwinError, find_twin
from torchtrace.errors import UsageError, warn_once
from torchtrace.nets.precision import check_bfloat16
from torchtrace.options import find_class
from torchtrace.spaces import Task
from torchtrace.training.config import Config


def env_factory(config: Config) -> EnvFactory:
    wrappers = []
    for entry in config.wrappers:
        kwargs = {"_target_": entry} if isinstance(entry, str) else dict(entry)
        wrappers.append(partial(find_class("wrappers", kwargs.pop("_target_", ""), gym.Wrapper), **kwargs))
    return EnvFactory(config.env, config.env_kwargs, [*wrappers, *[Feedback] * config.feedback])


def describe_task(config: Config, env: Env) -> Task:
    return describe(env, float64=_has_float64(config))


def choose_twins(
    config: Config, env: Env, task: Task, device: torch.device, *, required: bool
) -> TensorGroup | None:
    """What ``tensor_env=`` asks for. Only in machine code is a twin quicker than Gymnasium."""
    if not required and not (config.tensor_env == "auto" and config.mode in (True, "auto")):
        return None
    try:
        if config.vectorization == "async":
            raise NoTwinError("vectorization=async asks for processes")
        if config.log_info and not isinstance(env.unwrapped, TensorEnv):
            raise NoTwinError("log_info needs Gymnasium's own info")
        if not _has_float64(config):
            raise NoTwinError(f"device={config.device} has no float64")
        twins = TensorGroup(find_twin(env, trusts_tables=required), task, device)
        if twins.is_original and not type(env.unwrapped).__module__.startswith("torchtrace."):
            _try_out(twins, required)
        return twins
    except NoTwinError as error:
        if required:
            raise UsageError(
                f"tensor_env: {config.env} cannot run as a tensor environment: {error}"
            ) from None
    return None


def _try_out(twins: TensorGroup, required: bool) -> None:
    try:
        twins.try_out()
    except UsageError:
        raise
    except Exception as error:
        detail = repr(error)
        if "vmap" in str(error):
            detail = f"{str(error).partition('. ')[0]!r}; write torch.where for if, and draw only from random"
        refusal = NoTwinError(f"its step fails on a batch, with {detail}")
        if not required:
            warn_once("The environment is stepped through Gymnasium, which is slower", refusal)
        raise refusal from error


def _has_float64(config: Config) -> bool:
    return config.device.partition(":")[0] in ("cpu", "cuda")


def build_agent(config: Config, task: Task, device: torch.device) -> Agent:
    torch.manual_seed(int(np.random.SeedSequence(config.seed).generate_state(1)[0]))
    agent = config.agent_class(config, task, device)
    if config.precision == "bfloat16":
        check_bfloat16([network.module for network in agent.networks])
    if isinstance(agent, Prediction):
        from torchtrace.training.followed import find_policy  # which builds the agents of other runs

        names = {key: name for key in ("behaviour", "target") if (name := getattr(config, key))}
        agent.followed = {key: find_policy(key, name, task, device) for key, name in names.items()}
    return agent
