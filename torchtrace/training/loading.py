"""Brings back what a run learned."""

from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtrace._nest import map_leaves
from torchtrace._randomness import borrowed_globals
from torchtrace._saving import from_plain, to_plain
from torchtrace.agents import Agent
from torchtrace.errors import UsageError
from torchtrace.nets.network import Weights
from torchtrace.nets.normalization import Moments, ObservationMoments, Preprocessor, RewardScale
from torchtrace.training import checkpoint
from torchtrace.training.building import build_agent, describe_task, env_factory
from torchtrace.training.config import Config, parse
from torchtrace.training.policy import Model, TrainedPolicy


class Learned(NamedTuple):
    weights: Weights
    moments: ObservationMoments
    reward_moments: Moments | None


def load_policy(run: Path | str, device: torch.device | str = "cpu") -> TrainedPolicy:
    """The policy in a run's checkpoint, with its normalisation: ``action = policy(obs, info)``.

    ``policy.make_env()`` builds the run's environment, and ``policy.model`` is the ``nn.Module``.
    """
    saved = checkpoint.load(Path(run).expanduser())
    config = parse(saved["config"])
    with borrowed_globals(config.seed):
        make_env = env_factory(config)
        with closing(make_env()) as env:
            task = describe_task(config, env)
        agent = build_agent(config, task, torch.device(device))
    weights, moments, reward_moments = _learned(saved, agent, config)
    for network in agent.networks:
        network.load_extra_state(saved["learner"]["extra"])
    unit = 1.0 if reward_moments is None else float(RewardScale(reward_moments, torch.zeros(0)).unit)
    return TrainedPolicy(config, Model(agent, weights, moments), unit, make_env)


def load_start(agent: Agent, config: Config) -> Learned | None:
    """What ``init=`` asks for."""
    if config.init is None:
        return None
    try:
        return _learned(checkpoint.load(Path(config.init).expanduser()), agent, config)
    except UsageError as error:
        raise UsageError(f"init: {error}") from error


def _learned(saved: dict[str, Any], agent: Agent, config: Config) -> Learned:
    state, device = saved["learner"]["state"], agent.device
    weights = {key: tensor.to(device, copy=True) for key, tensor in state["agent"]["weights"].items()}
    for key, tensor in agent.initial_weights().items():
        if key not in weights:
            raise UsageError(f"the saved network does not fit: it has no {key}; use the same net and agent")
        if weights[key].shape != tensor.shape:
            raise UsageError(
                f"the saved network does not fit: its {key} is {list(weights[key].shape)}, "
                f"and this one's {list(tensor.shape)}"
            )
    moments = Preprocessor(agent.task.observation).init(device, normalize=config.standardises)
    scale = RewardScale.empty(1, device).moments if config.scales_rewards else None
    theirs = (state["moments"], state["reward_scale"] and state["reward_scale"]["moments"])
    if map_leaves(np.shape, to_plain((moments, scale))) != map_leaves(np.shape, theirs):
        raise UsageError(
            "the saved normalisers do not fit: use the same normalize options and kind of observation"
        )
    return Learned(weights, *from_plain((moments, scale), theirs, device))
