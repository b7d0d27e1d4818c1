"""The policies whose values a prediction run learns: trained runs, and users' functions."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.agents import Prediction
from torchtrace.agents.prediction import Followed
from torchtrace.errors import UsageError
from torchtrace.options import find, is_path
from torchtrace.spaces import Task
from torchtrace.training.loading import load_policy
from torchtrace.training.policy import Model


def find_policy(key: str, name: str, task: Task, device: torch.device) -> Followed:
    if is_path(name) and "/" not in name and not Path(name).is_dir():
        function = find(key, name)
        if not getattr(function, "is_policy", False):  # so that a config from elsewhere cannot call just any
            raise UsageError(f"{key}: {name} is not marked @torchtrace.policies.policy")
        return _Function(key, function, task.actions)  # type: ignore[arg-type]
    try:
        policy = load_policy(name, device)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error
    shapes = [map_leaves(lambda field: str(field.shape), each.observation) for each in (task, policy.task)]
    if shapes[0] != shapes[1] or policy.task.actions != task.actions or not policy.task.action.categorical:
        trained_on = f"{policy.config.env} with feedback={str(policy.config.feedback).lower()}"
        raise UsageError(f"{key}: {name} was trained on {trained_on}, whose spaces do not fit")
    if policy.config.net.has_memory or isinstance(policy.model.agent, Prediction):
        raise UsageError(f"{key}: {name} must have learned a policy of the observation alone")
    return _Trained(policy.model.requires_grad_(False))


class _Trained:
    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, obs: Nest, mask: Tensor | None) -> Tensor:
        return self.model.agent.probabilities(self.model(obs), mask)


class _Function:
    def __init__(self, key: str, function: Callable[[Nest], Tensor], actions: int) -> None:
        self.key, self.function, self.actions = key, function, actions

    def __call__(self, obs: Nest, mask: Tensor | None) -> Tensor:
        shares, shape = self.function(obs), [len(leaves(obs)[0]), self.actions]
        if not isinstance(shares, Tensor) or list(shares.shape) != shape:
            raise UsageError(f"{self.key}: the function must give a tensor of probabilities of shape {shape}")
        shares = shares.detach().to(torch.get_default_dtype())
        return shares if mask is None else shares * mask / (shares * mask).sum(-1, keepdim=True)
