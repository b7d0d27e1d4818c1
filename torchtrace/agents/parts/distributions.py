"""An actor's policy, from its network's outputs."""

import math

import torch
from torch import Tensor

from torchtrace.draws import Random
from torchtrace.policies import masked, sample, select_action


class Categorical:
    """The actor's outputs are logits."""

    def __init__(self, outputs: Tensor, mask: Tensor | None) -> None:
        log_pi = masked(outputs, mask).log_softmax(-1)
        self._pi = log_pi.exp()
        self._log_pi = log_pi if mask is None else torch.where(mask, log_pi, 0)

    def sample(self, random: Random) -> Tensor:
        return sample(self._pi, random.exponential(*self._pi.shape))

    def log_probability(self, action: Tensor) -> Tensor:
        return select_action(self._log_pi, action)

    def entropy(self) -> Tensor:
        return -(self._pi * self._log_pi).sum(-1)


class Gaussian:
    """The actor's outputs are the means and then the deviations, as from ``nets.bodies.GaussianHead``."""

    def __init__(self, outputs: Tensor, mask: Tensor | None = None) -> None:
        self._mean, self._deviation = outputs.chunk(2, -1)

    def sample(self, random: Random) -> Tensor:
        return self._mean + self._deviation * random.normal(*self._mean.shape)

    def log_probability(self, action: Tensor) -> Tensor:
        return (0.5 - 0.5 * ((action - self._mean) / self._deviation).square()).sum(-1) - self.entropy()

    def entropy(self) -> Tensor:
        return (self._deviation.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)
