"""Running normalisation of observations and rewards, from state to state."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchtrace._checks import Scalar
from torchtrace._nest import Nest, leaves, map_leaves, with_leaves
from torchtrace.nets.memory import Recall
from torchtrace.spaces import Field

# An input that has never varied would otherwise swamp the rest the first time it does.
_CLIP = 10.0


class Moments(NamedTuple):
    """Of all the data so far. Nothing is squared or given an epsilon, so any scale works."""

    samples: Tensor
    mean: Tensor
    deviation: Tensor

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "Moments":
        mean = torch.zeros(shape, dtype=dtype, device=device)
        return cls(torch.zeros((), dtype=torch.int64, device=device), mean, torch.ones_like(mean))

    def updated(self, batch: Tensor) -> "Moments":
        """With s the batch's share of the data: σ² ← (1 − s)σ² + s(1 − s)(mean − μ)² + s · variance."""
        samples = self.samples + len(batch)
        share = len(batch) / samples.to(batch.dtype)
        # Taken from the first row, a constant's mean is exact.
        middle = batch[0] if len(batch) == 1 else batch[0] + (batch - batch[0]).mean(0)
        shift, kept = middle - self.mean, (1 - share).sqrt()
        deviation = torch.hypot(kept * self.deviation, kept * share.sqrt() * shift)
        if len(batch) > 1:
            sizes = (batch - middle).abs()
            spread = _positive(sizes.amax(0))
            # Compiled code may round a value anew at each use, so a size could pass a spread of nothing.
            within = spread * (share * (sizes / spread).clamp(max=1).square().mean(0)).sqrt()
            deviation = torch.hypot(deviation, within)
        return Moments(samples, self.mean + share * shift, deviation)

    def standardised(self, batch: Tensor) -> Tensor:
        return ((batch - self.mean) / _positive(self.deviation)).clamp(-_CLIP, _CLIP)


class RewardScale(NamedTuple):
    """The running deviation of the discounted sum u ← γu + r, by which rewards are divided."""

    moments: Moments
    discounted: Tensor

    @classmethod
    def empty(cls, num_envs: int, device: torch.device) -> "RewardScale":
        return cls(Moments.empty((), torch.get_default_dtype(), device), torch.zeros(num_envs, device=device))

    @property
    def unit(self) -> Tensor:
        return torch.where(self.moments.deviation > 0, self.moments.deviation, 1)

    def updated(self, reward: Tensor, first: Tensor, gamma: Scalar) -> "RewardScale":
        # Counting u = 0 at each start gives the very first reward a scale of its own size.
        discounted = (gamma * self.discounted + reward).masked_fill(first, 0)
        return RewardScale(self.moments.updated(discounted), discounted)

    def centered(self, reward: Tensor, first: Tensor) -> "RewardScale":
        """Follows the rewards themselves instead, whose deviation no shift changes."""
        moments = self.moments.updated(torch.where(first, self.moments.mean, reward))
        return self._replace(moments=map_leaves(partial(torch.where, first.all()), self.moments, moments))


ObservationMoments = tuple[Moments | None, ...]


class Preprocessor(nn.Module):
    """Makes raw observations fit for a network, keeping their shapes.

    Categorical parts become int64 indices from 0. The rest become floats, with pixels in [0, 1],
    and are standardised where they have moments.
    """

    def __init__(self, observation: Nest) -> None:
        super().__init__()
        self.fields: list[Field] = leaves(observation)
        for index, field in enumerate(self.fields):
            self.register_buffer(
                f"start{index}", torch.tensor(field.low).long() if field.categorical else None, False
            )

    def init(self, device: torch.device, *, normalize: bool) -> ObservationMoments:
        return tuple(
            Moments.empty(field.shape, _working_dtype(field), device)
            if normalize and not field.categorical
            else None
            for field in self.fields
        )

    def updated(self, moments: ObservationMoments, obs: Nest) -> ObservationMoments:
        parts = zip(self.fields, moments, leaves(obs), strict=True)
        return tuple(held and held.updated(_amounts(field, raw)) for field, held, raw in parts)

    def forward(self, moments: ObservationMoments, obs: Nest) -> Nest:
        if isinstance(obs, Recall):
            return obs._replace(obs=self(moments, obs.obs))
        inputs = []
        for index, (field, held, raw) in enumerate(zip(self.fields, moments, leaves(obs), strict=True)):
            if field.categorical:
                inputs.append(raw.long() - getattr(self, f"start{index}"))
            else:
                amounts = held.standardised(_amounts(field, raw)) if held else _amounts(field, raw)
                inputs.append(amounts.to(torch.get_default_dtype()))
        return with_leaves(obs, inputs)


def _working_dtype(field: Field) -> torch.dtype:
    return torch.float64 if field.is_wide else torch.get_default_dtype()


def _amounts(field: Field, raw: Tensor) -> Tensor:
    amounts = raw.to(_working_dtype(field))
    return amounts / 255 if field.is_pixels else amounts


def _positive(size: Tensor) -> Tensor:
    return size.clamp(min=torch.finfo(size.dtype).tiny)
