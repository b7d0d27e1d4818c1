"""Reward centering (Naik et al., 2024): δ = r − r̄ + γv′ − v, and r̄ ← r̄ + βδ."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from torchtrace.agents.base import AgentOptions
from torchtrace.options import Fraction, without_effect
from torchtrace.returns.recursion import Backup, Rewards
from torchtrace.spaces import Task


class RewardRate(NamedTuple):
    mean: Tensor
    """r̄, in the environment's units."""
    filled: Tensor
    """o ← o + β(1 − o), from 0. Dividing β by it leaves the start of r̄ with no influence."""

    def updated(self, td_error: Tensor, weight: Tensor, step_size: Tensor | float) -> "RewardRate":
        """Each δ counts by its weight: 0 where there is no transition, and ρ off-policy."""
        weight = weight.to(td_error.dtype).expand_as(td_error)
        share = (step_size * weight.mean()).clamp(max=1)
        filled, tiny = self.filled + share * (1 - self.filled), torch.finfo(td_error.dtype).tiny
        error = torch.where(weight > 0, weight * td_error, 0).sum() / weight.sum().clamp(min=tiny)
        return RewardRate(self.mean + share / filled.clamp(min=tiny) * error, filled)


class Centering(AgentOptions):
    """With ``centering``, ``now.reward`` has r̄ taken off. Subtract ``numbers.recenter`` from each δ."""

    centering: bool = False
    centering_rate: Annotated[Fraction, Field(gt=0)] = 0.01

    if TYPE_CHECKING:
        reward_rates: list[RewardRate]
        """Only in ``numbers``: the rate before the step, and after each change."""

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | without_effect(not self.centering, "centering=false", "centering_rate")

    def scaled(self, reward: Tensor) -> Tensor:
        return super().scaled(reward - self.reward_rates[-1].mean if self.centering else reward)

    def recenter(self, td_error: Tensor, weight: Tensor) -> Tensor | float:
        """In a step: learn r̄ from one-step errors. Returns how far it has risen, in the errors' units."""
        if not self.centering:
            return 0.0
        before = self.reward_rates[-1]
        self.reward_rates.append(
            before.updated(td_error.detach() * self.reward_unit, weight, self.centering_rate)
        )
        return (self.reward_rates[-1].mean - before.mean) / self.reward_unit

    def recentered(self, path: Rewards, backup: Backup, value: Tensor, valid: Tensor | None) -> Rewards:
        """In a step: learn r̄ from the first steps of ``path``, whose values are given, and take it off."""
        if not self.centering:
            return path
        errors = path.one_step(backup.bootstrap, self.gamma)[:, : value.shape[1]] - value
        rise = self.recenter(errors, torch.ones_like(errors) if valid is None else valid)
        return dataclasses.replace(path, reward=path.reward - rise)
