"""Running normalisation of observations and rewards, as part of the step."""

import torch
from torch import Tensor, nn

from torchtrace._checks import Scalar
from torchtrace._nest import Nest, leaves, with_leaves
from torchtrace.spaces import Field

# An input that has never varied would otherwise swamp the rest the first time it does.
_CLIP = 10.0


class RunningMoments(nn.Module):
    """The mean and variance of all that ``update`` has seen."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, batch: Tensor) -> None:
        share = len(batch) / self.count.add_(len(batch)).to(batch.dtype)
        before = batch - self.mean
        self.mean.addcmul_(before.mean(0), share)
        self.variance.lerp_((before * (batch - self.mean)).mean(0), share)

    def forward(self, batch: Tensor) -> Tensor:
        return ((batch - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-_CLIP, _CLIP)


class Preprocessor(nn.Module):
    """Makes raw observations fit for a network, keeping their shapes.

    Categorical parts become int64 indices from 0. The rest become floats, with pixels in [0, 1],
    and are standardised if ``normalize`` is set.
    """

    def __init__(self, observation: Nest, *, normalize: bool) -> None:
        super().__init__()
        self.parts = nn.ModuleList(_Part(field, normalize) for field in leaves(observation))

    def forward(self, obs: Nest, *, learn: bool = False) -> Nest:
        """With ``learn``, the observations also count towards the running statistics."""
        return with_leaves(
            obs, [part(leaf, learn) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        )


class _Part(nn.Module):
    start: Tensor | None

    def __init__(self, field: Field, normalize: bool) -> None:
        super().__init__()
        self.is_pixels = field.is_pixels
        self.register_buffer("start", torch.tensor(field.low).long() if field.categorical else None, False)
        self.moments = RunningMoments(field.shape) if normalize and not field.categorical else None

    def forward(self, raw: Tensor, learn: bool) -> Tensor:
        if self.start is not None:
            return raw.long() - self.start
        amounts = raw.to(torch.get_default_dtype())
        if self.is_pixels:
            amounts = amounts / 255
        if self.moments is None:
            return amounts
        if learn:
            self.moments.update(amounts)
        return self.moments(amounts)


class RewardScale(nn.Module):
    """The running deviation of the discounted sum u ← γu + r, by which rewards are divided."""

    discounted: Tensor

    def __init__(self, num_envs: int, gamma: Scalar) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = RunningMoments(())
        self.register_buffer("discounted", torch.zeros(num_envs))

    def update(self, reward: Tensor, first: Tensor) -> None:
        # Counting u = 0 at each start gives the very first reward a scale of its own size.
        self.discounted.copy_((self.gamma * self.discounted + reward).masked_fill(first, 0))
        self.moments.update(self.discounted)

    def forward(self) -> Tensor:
        return torch.where(self.moments.variance > 0, self.moments.variance.sqrt(), 1)
