"""Builds the environment factory and the model that a config describes."""

import inspect
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from torchtrace import networks
from torchtrace._nest import leaves, map_leaves
from torchtrace.envs import EnvFactory
from torchtrace.errors import UsageError
from torchtrace.features import Flat, OneHot, Tiles
from torchtrace.images import ImageFeatures
from torchtrace.networks import Encoder, Model
from torchtrace.normalization import Preprocessor
from torchtrace.policies import Fixed
from torchtrace.spaces import Field, Task
from torchtrace.training.config import Config, Net, unknown_key
from torchtrace.training.resolve import find_class


def build_env_factory(config: Config) -> EnvFactory:
    wrappers = []
    for entry in config.wrappers:
        kwargs = {"_target_": entry} if isinstance(entry, str) else dict(entry)
        wrappers.append(partial(find_class("wrappers", kwargs.pop("_target_", ""), gym.Wrapper), **kwargs))
    return EnvFactory(config.env, config.env_kwargs, wrappers)


def build_model(config: Config, task: Task, make_env: EnvFactory) -> Model:
    """The model, on the CPU, with weights drawn from torch's global generator."""
    normalize = config.normalize.observations and config.net.kind != "tiles"
    # A continuous action takes a mean and a deviation for each entry.
    outputs = 1 if config.agent == "prediction" else task.actions * (1 if task.action.categorical else 2)
    network = build_network(config.net, task, outputs, make_env)
    if not task.action.categorical:
        network = nn.Sequential(network, networks.GaussianHead(bounded=task.action.is_bounded))
    return Model(Preprocessor(task.observation, normalize=normalize), network)


def fixed_policies(config: Config, task: Task, device: torch.device | str = "cpu") -> tuple[Fixed, Fixed]:
    """The behaviour and target policies of a prediction run."""
    behaviour = config.behaviour_probs or [1 / task.actions] * task.actions
    target = config.target_probs or behaviour
    for key, shares in (("behaviour_probs", behaviour), ("target_probs", target)):
        if len(shares) != task.actions or abs(sum(shares) - 1) > 0.011:
            raise UsageError(f"{key}: needs {task.actions} probabilities that sum to 1, got {shares}")
        if task.masked and 0 in shares:
            raise UsageError(f"{key}: must all be above 0, since a mask may forbid every other action")
    if any(pi > 0 and mu == 0 for pi, mu in zip(target, behaviour, strict=True)):
        raise UsageError("behaviour_probs: must cover target_probs, but never takes one of its actions")
    return Fixed(torch.tensor(behaviour, device=device)), Fixed(torch.tensor(target, device=device))


def find_device(key: str, name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"{key}: {name!r} is not available: {str(error).splitlines()[0]}") from error


def build_network(net: Net, task: Task, outputs: int, make_env: EnvFactory) -> nn.Module:
    if net.target is not None:
        return _checked(_own_network(net, net.target, outputs, make_env), task, outputs)
    if net.model_extra:
        raise unknown_key(f"net.{next(iter(net.model_extra))}", [f"net.{key}" for key in Net.model_fields])
    if net.kind == "conv" and not any(field.is_image for field in leaves(task.observation)):
        raise UsageError("net: conv needs an image among the observations; use net=mlp")
    encoder = Encoder([_features(net, field) for field in leaves(task.observation)])
    # Separate states share nothing that hidden layers could generalise from, so they get a table.
    is_one_state = (
        isinstance(task.observation, Field) and task.observation.categorical and not task.observation.shape
    )
    if net.kind in ("linear", "tiles") or (net.kind == "auto" and net.hidden is None and is_one_state):
        return networks.linear(encoder, outputs)
    network = networks.mlp(encoder, net.widths, outputs, layer_norm=net.layer_norm)
    if net.sparsity:
        networks.sparsify(network, net.sparsity)
    return network


def _features(net: Net, field: Field) -> nn.Module:
    if field.categorical:
        return OneHot(field)
    if net.kind in ("auto", "conv") and field.is_image:
        return ImageFeatures(field, layer_norm=net.layer_norm)
    if net.kind != "tiles":
        return Flat(field)
    try:
        low = field.low if net.low is None else np.reshape(net.low, field.shape)
        high = field.high if net.high is None else np.reshape(net.high, field.shape)
        unit = 255 if field.is_pixels else 1  # as the preprocessor scales them
        return Tiles(Field(low / unit, high / unit), net.tilings, net.tiles)
    except ValueError as error:
        raise UsageError(f"net: {error}; see net.low, net.high and net.tiles") from error


def _own_network(net: Net, path: str, outputs: int, make_env: EnvFactory) -> nn.Module:
    """Give the user's class whichever of the offered arguments its constructor names."""
    cls = find_class("net._target_", path, nn.Module)
    with make_env() as env:
        offered = {"observation_space": env.observation_space, "action_space": env.action_space}
    named = inspect.signature(cls).parameters
    kwargs = {k: v for k, v in {**offered, "outputs": outputs, "hidden": net.widths}.items() if k in named}
    try:
        return cls(**{**kwargs, **(net.model_extra or {})})
    except TypeError as error:
        raise UsageError(f"net._target_: {error}") from error


@torch.no_grad()
def _checked(network: nn.Module, task: Task, outputs: int) -> nn.Module:
    """Try the network on a batch of two, which also gives lazy layers their weights."""
    raw = map_leaves(
        lambda field: torch.tensor(np.zeros_like(field.low).clip(field.low, field.high)), task.observation
    )
    batch = Preprocessor(task.observation, normalize=False)(
        map_leaves(lambda leaf: torch.stack([leaf] * 2), raw)
    )
    try:
        shape = list(network.eval()(batch).shape)
    except Exception as error:
        raise UsageError(f"net._target_: the network failed on a batch of observations: {error!r}") from error
    if shape != [2, outputs]:
        raise UsageError(
            f"net._target_: for a batch of 2 the network must return [2, {outputs}], not {shape}"
        )
    return network
