"""Builds the environment factory and the model that a config describes."""

import inspect
from functools import partial

import gymnasium as gym
import torch
from torch import nn

from torchtrace import networks
from torchtrace._nest import leaves
from torchtrace.envs import EnvFactory
from torchtrace.errors import UsageError
from torchtrace.networks import Encoder, Model
from torchtrace.normalization import Preprocessor
from torchtrace.spaces import Task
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
    preprocess = Preprocessor(task.observation, normalize=config.normalize.observations)
    return Model(preprocess, _network(config.net, task, task.actions, make_env))


def find_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device: {name!r} is not available: {str(error).splitlines()[0]}") from error


def _network(net: Net, task: Task, outputs: int, make_env: EnvFactory) -> nn.Module:
    if net.target is not None:
        return _own_network(net, net.target, outputs, make_env)
    if net.model_extra:
        raise unknown_key(f"net.{next(iter(net.model_extra))}", [f"net.{key}" for key in Net.model_fields])
    encoder = Encoder([networks.plain_features(field) for field in leaves(task.observation)])
    network = networks.mlp(encoder, net.hidden, outputs, layer_norm=net.layer_norm)
    if net.sparsity:
        networks.sparsify(network, net.sparsity)
    return network


def _own_network(net: Net, path: str, outputs: int, make_env: EnvFactory) -> nn.Module:
    """Give the user's class whichever of the offered arguments its constructor names."""
    cls = find_class("net._target_", path, nn.Module)
    with make_env() as env:
        offered = {"observation_space": env.observation_space, "action_space": env.action_space}
    named = inspect.signature(cls).parameters
    kwargs = {k: v for k, v in {**offered, "outputs": outputs, "hidden": net.hidden}.items() if k in named}
    try:
        return cls(**{**kwargs, **(net.model_extra or {})})
    except TypeError as error:
        raise UsageError(f"net._target_: {error}") from error
