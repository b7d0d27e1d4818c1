"""What a run has learned, for acting and for reading values."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtrace._arrays import put, take
from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.agents import Agent
from torchtrace.envs.intake import Intake, blank_timestep
from torchtrace.envs.make import EnvFactory
from torchtrace.nets.memory import Recall
from torchtrace.nets.network import Weights
from torchtrace.nets.normalization import Moments, ObservationMoments, Preprocessor
from torchtrace.policies import find_mask
from torchtrace.spaces import TimeStep
from torchtrace.training.config import Config


class Model(nn.Module):
    """An agent's networks with their normalisation: a batch of raw observations in, ``[B, outputs]`` out.

    It copies the agent, unless it ``borrows`` one whose networks keep nothing beside their weights.
    """

    def __init__(
        self, agent: Agent, weights: Weights, moments: ObservationMoments, *, borrows: bool = False
    ) -> None:
        super().__init__()
        with _CopyingWithoutGradient():
            self.agent = agent if borrows else copy.deepcopy(agent)
        self.weights = {key: tensor.to(agent.device, copy=True) for key, tensor in weights.items()}
        for network in () if borrows else self.agent.networks:
            self.weights |= network.adopt(weights)
            self.add_module(network.name, network.module)
        self.preprocessor = Preprocessor(agent.task.observation).to(agent.device)
        for index, held in enumerate(moments):
            for name, tensor in zip(Moments._fields, held or [None] * 3, strict=True):
                self.register_buffer(
                    f"{name}{index}", tensor if tensor is None else tensor.to(agent.device, copy=True)
                )

    def preprocess(self, obs: Nest) -> Nest:
        parts = [
            [self._buffers[f"{name}{index}"] for name in Moments._fields] for index in range(len(leaves(obs)))
        ]
        return self.preprocessor(
            tuple(None if part[0] is None else Moments._make(part) for part in parts), obs
        )

    def forward(self, obs: Nest, memory: Nest = None) -> Any:
        """With memory, it gives the outputs and the next memory. None starts an episode."""
        rows = len(leaves(obs)[0])
        first = torch.zeros(rows, dtype=torch.bool, device=leaves(obs)[0].device)
        inputs, memory = self.recalled(obs, memory or self.agent.blank_memory(rows), first)
        outputs = self.agent.outputs(self.weights, inputs)
        return outputs if memory is None else (outputs, memory)

    def recalled(self, obs: Nest, memory: Nest, first: Tensor) -> tuple[Nest, Nest]:
        return self.agent.recalled(self.weights, self.preprocess(obs), memory, first)

    def act(self, now: TimeStep, memory: Nest) -> tuple[Tensor, Nest]:
        inputs, memory = self.recalled(now.obs, memory, now.first)
        return self.agent.act(self.weights, inputs, now.obs, now.mask), memory


class TrainedPolicy:
    """Acts as a run's model says is best, with its normalisation frozen.

    If its network has memory, call ``reset`` at the start of each episode.
    """

    def __init__(self, config: Config, model: Model, reward_unit: float, make_env: EnvFactory) -> None:
        self.config, self.model, self.make_env = config, model.eval(), make_env
        self.task, self._reward_unit = model.agent.task, reward_unit
        self._now = blank_timestep(self.task, 1)
        self._intake = Intake(self.task, self._now, 0)
        self.reset()

    def reset(self) -> None:
        self._memory = self.model.agent.blank_memory(1)

    def __call__(self, obs: Any, info: dict[str, Any] | None = None) -> Any:
        """The action for one observation, ready for ``env.step``. ``info`` may hold the action mask."""
        if self.task.masked and find_mask(obs, info) is None:
            raise ValueError("this environment masks its actions: call the policy as policy(obs, info)")
        self._intake.put(obs, info, 0.0, False, False, False)
        actions, self._memory = self.decide(self._now, [0], self._memory)
        return actions[0]

    @torch.no_grad()
    def values(self, obs: Any) -> NDArray[Any]:
        """The action values of an observation, ``[actions]``, or of a batch, without reward normalisation.

        An actor-critic, or a prediction run, has one value for the state instead. With memory, each
        observation is taken as the next of the present episode, and is not remembered.
        """
        fields, model = self.task.observation, self.model
        arrays = map_leaves(lambda field, leaf: np.asarray(leaf, field.dtype), fields, obs)
        is_batch = leaves(arrays)[0].ndim > len(leaves(fields)[0].shape)
        for field, leaf in zip(leaves(fields), leaves(arrays), strict=True):
            if leaf.shape[is_batch:] != field.shape and not leaf.size == math.prod(field.shape) == 1:
                raise ValueError(f"an observation has shape {list(field.shape)}; got {list(leaf.shape)}")
        batch = map_leaves(lambda field, leaf: leaf.reshape(-1, *field.shape), fields, arrays)
        inputs = model.preprocess(self._tensors(batch))
        if self._memory:
            rows = len(leaves(batch)[0])
            inputs = Recall(inputs, map_leaves(lambda leaf: leaf.expand(rows, *leaf.shape[1:]), self._memory))
        values = model.agent.values(model.weights, inputs).cpu().numpy()
        return self._reward_unit * (values if is_batch else values[0])

    @torch.no_grad()
    def decide(self, timestep: TimeStep, rows: list[int], memory: Nest) -> tuple[Any, Nest]:
        """The environments' actions for these rows, and the memory of all."""
        now = self._tensors(map_leaves(lambda array: array[rows], timestep))
        action, after = self.model.act(now, memory and take(memory, rows))
        return self.task.env_actions(action.cpu().numpy()), memory and put(memory, rows, after)

    def _tensors(self, arrays: Nest) -> Nest:
        device = self.model.agent.device
        return map_leaves(lambda array: torch.tensor(array, device=device), arrays)


class _CopyingWithoutGradient(TorchFunctionMode):
    """A network may keep an activation, which torch would refuse to copy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
