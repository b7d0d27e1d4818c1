"""The one recursion behind every multi-step target."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchtrace._checks import Scalar, as_horizon, check_range, is_readable

_LONGEST_UNROLLED = 8


class Backup(NamedTuple):
    """A method's coefficients in G = r + γ (b′ + λ c′ (G′ − q′)), each aligned with ``next_*``."""

    bootstrap: Tensor
    """b′, the estimate of what the next state is worth."""
    carry: Scalar
    """c′, the share of the later errors that flows back."""
    baseline: Tensor
    """q′, the estimate that the next return corrects."""


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """Rewards and episode ends, with time along ``time_dim``. Entry t is the transition out of step t."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor | None = None
    time_dim: int = -1

    def __post_init__(self) -> None:
        if not isinstance(self.reward, Tensor) or self.reward.ndim == 0:
            raise TypeError("reward must be a tensor with an axis of time")
        if not -self.reward.ndim <= self.time_dim < self.reward.ndim:
            raise ValueError(f"time_dim={self.time_dim} is not an axis of reward, {list(self.reward.shape)}")
        for name in ("terminated", "truncated"):
            flags = getattr(self, name)
            if flags is not None:
                object.__setattr__(self, name, self.aligned(name, flags).bool())

    @property
    def ended(self) -> Tensor:
        return self.terminated if self.truncated is None else self.terminated | self.truncated

    def aligned(self, name: str, tensor: Tensor, *trailing: int) -> Tensor:
        """Refuse any shape but the reward's: broadcasting would silently mix steps."""
        expected = (*self.reward.shape, *trailing)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.shape != expected:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, expected {list(expected)}: "
                "there is one entry for each reward, and any axis of actions comes last"
            )
        return tensor.detach() if tensor.requires_grad else tensor

    def fraction(self, name: str, value: Scalar) -> Scalar:
        """Check a γ, λ or σ: a number in [0, 1], or a tensor of them that broadcasts to the rewards."""
        check_range(name, value)
        if not isinstance(value, Tensor):
            return value
        shape = self.reward.shape
        pairs = zip(reversed(value.shape), reversed(shape), strict=False)
        if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(f"{name} has shape {list(value.shape)}, which does not fit {list(shape)}")
        return value.detach()

    def one_step(self, bootstrap: Tensor, gamma: Scalar) -> Tensor:
        """r + γb′, with nothing bootstrapped after a termination."""
        return self.reward.detach() + gamma * bootstrap.masked_fill(self.terminated, 0)

    def returns(self, backup: Backup, *, gamma: Scalar, lam: Scalar, n: int | None) -> Tensor:
        """G for each step, over a window of ``n`` steps that also stops at an episode's end."""
        gamma, lam = self.fraction("gamma", gamma), self.fraction("lam", lam)
        last = self.one_step(backup.bootstrap, gamma)
        carry = lam * backup.carry
        # Grouped so that b′ and q′ cancel exactly in a plain n-step return, however large they are.
        offset = self.reward.detach() + gamma * (backup.bootstrap - carry * backup.baseline)
        return self.scan(offset, gamma * carry, last, n)

    def scan(self, offset: Tensor, factor: Scalar, last: Tensor, n: int | None) -> Tensor:
        """``scan`` along these rewards' axis of time, within their episodes."""
        if self.time_dim in (-1, self.reward.ndim - 1):
            return scan(offset, factor, last, stop=self.ended, n=n)

        def time_last(tensor: Tensor) -> Tensor:
            return tensor.expand_as(last).movedim(self.time_dim, -1)

        factor = time_last(factor) if isinstance(factor, Tensor) else factor
        result = scan(time_last(offset), factor, time_last(last), stop=time_last(self.ended), n=n)
        return result.movedim(-1, self.time_dim).contiguous()


def scan(offset: Tensor, factor: Scalar, last: Tensor, *, stop: Tensor, n: int | None) -> Tensor:
    """Solve y_t = offset_t + factor_t · y_{t+1} over a window of ``n`` steps for every t.

    A window's final step takes y = ``last``. Windows also end where ``stop`` is set and with the data.
    With no limit on n, that is the loop in ``_backwards``. Composing the affine maps by doubling gives
    the same in O(log n) tensor operations, and never subtracts one long sum from another.
    """
    n, length = as_horizon(n), last.shape[-1]
    if n == 1 or length <= 1:
        return last
    if not isinstance(factor, Tensor):
        factor = last.new_full((), factor)
    if torch.compiler.is_compiling() and length <= _LONGEST_UNROLLED and (n is None or n >= length):
        return _backwards(offset, factor.expand_as(last), last, stop)
    # Maps past the end of the data do nothing, so an unlimited window rounds up to a power of two.
    remaining = 1 << (length - 2).bit_length() if n is None or n >= length else n - 1
    stop = pad(stop[..., :-1], (0, 1), value=True)
    offset = torch.where(stop, last, offset)
    factor = torch.where(stop, 0, factor).to(offset.dtype)

    if is_readable(last):
        result = _compose(offset, factor, last, remaining, operator.mul)
        if math.isfinite(result.sum()):
            return result
    return _compose(offset, factor, last, remaining, _cutting_product)


def _backwards(offset: Tensor, factor: Tensor, last: Tensor, stop: Tensor) -> Tensor:
    """The plain form, which for a short window is also the one that compiles best."""
    y = [last[..., -1]]
    for t in reversed(range(last.shape[-1] - 1)):
        carried = offset[..., t] + _cutting_product(factor[..., t], y[0])
        y.insert(0, torch.where(stop[..., t], last[..., t], carried))
    return torch.stack(y, -1)


def _compose(
    offset: Tensor, factor: Tensor, result: Tensor, remaining: int, times: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply ``remaining`` successive maps to ``result``. What rolls round the end meets a factor of 0."""
    span = 1
    while True:
        if remaining & 1:
            result = times(factor, result.roll(-span, -1)).add_(offset)
        remaining >>= 1
        if not remaining:
            return result
        offset = times(factor, offset.roll(-span, -1)).add_(offset)
        factor = times(factor, factor.roll(-span, -1))
        span *= 2


def _cutting_product(factor: Tensor, later: Tensor) -> Tensor:
    """A slower product, in which a factor of 0 cuts off even an infinity or a NaN."""
    return (factor * later).masked_fill_(factor == 0, 0)
