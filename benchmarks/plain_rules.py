"""Each step rule as its users would write it: an optimizer with an in-place loop over the tensors."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

DECAY = 0.99 * 0.8


class Plain(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], rule: str) -> None:
        super().__init__(params, {})
        self.rule, self.params = getattr(self, rule), self.param_groups[0]["params"]
        self.traces = [torch.zeros_like(p) for p in self.params]
        self.moments = [torch.zeros_like(p) for p in self.params]
        self.steps, self.old_value, self.sensitivity, self.error_square = 0, 0.0, 0.0, 0.0

    @torch.no_grad()
    def step(self, td_error: float, value: float = 0.0, next_value: float = 0.0, done: bool = False) -> None:
        self.steps += 1
        self.rule(td_error, value - self.old_value)
        self.old_value = next_value
        if done:
            for trace in self.traces:
                trace.zero_()

    def td_lambda(self, td_error: float, drift: float) -> None:
        for param, trace in zip(self.params, self.traces, strict=True):
            param.add_(trace.mul_(DECAY).add_(param.grad), alpha=1e-4 * td_error)

    def normalized(self, td_error: float, drift: float) -> None:
        directions = [p.grad / divisor for p, divisor in zip(self.params, self._divisors(), strict=True)]
        rate = 0.2 / self._with_grad(directions)
        for param, trace, direction in zip(self.params, self.traces, directions, strict=True):
            param.add_(trace.mul_(DECAY).add_(direction, alpha=rate), alpha=td_error)

    def normalized_dutch(self, td_error: float, drift: float) -> None:
        directions = [p.grad / divisor for p, divisor in zip(self.params, self._divisors(), strict=True)]
        rate, overlap = 0.2 / self._with_grad(directions), self._with_grad(self.traces)
        for param, trace, direction in zip(self.params, self.traces, directions, strict=True):
            trace.mul_(DECAY).add_(direction, alpha=(1 - DECAY * overlap) * rate)
            param.add_(trace, alpha=td_error + drift).add_(direction, alpha=-drift * rate)

    def streamx(self, td_error: float, drift: float) -> None:
        for param, trace, peak in zip(self.params, self.traces, self.moments, strict=True):
            update = trace.mul_(DECAY).add_(param.grad) * td_error
            torch.maximum(peak.mul_(0.99995), update.abs(), out=peak)
            param.addcdiv_(update, peak + 1e-8, value=3e-4)

    def obgd(self, td_error: float, drift: float) -> None:
        pairs = list(zip(self.params, self.traces, strict=True))
        norm = sum(trace.mul_(DECAY).add_(param.grad).abs().sum().item() for param, trace in pairs)
        for param, trace in pairs:
            param.add_(trace, alpha=td_error / max(1, 2 * max(abs(td_error), 1) * norm))

    def intentional(self, td_error: float, drift: float) -> None:
        divisors, directions, reach = self._divisors(), [], 0.0
        sensitivity = self._with_grad([p.grad / d for p, d in zip(self.params, divisors, strict=True)])
        for param, trace, divisor in zip(self.params, self.traces, divisors, strict=True):
            directions.append(trace.mul_(DECAY).add_(param.grad) / divisor)
            reach += torch.dot(trace.view(-1), directions[-1].view(-1)).item()
        self.sensitivity += (1 - DECAY) * (sensitivity - self.sensitivity)
        self.error_square += 0.0002 * (td_error**2 - self.error_square)
        bound = 20 * math.sqrt(self.error_square / (1 - 0.9998**self.steps))
        reach = max(math.sqrt(self.sensitivity / (1 - DECAY**self.steps) * reach), 1e-8)
        for param, direction in zip(self.params, directions, strict=True):
            param.add_(direction, alpha=0.25 * max(-bound, min(td_error, bound)) / reach)

    def _divisors(self) -> list[Tensor]:
        for param, square in zip(self.params, self.moments, strict=True):
            square.mul_(0.999).addcmul_(param.grad, param.grad, value=0.001)
        return [(square / (1 - 0.999**self.steps)).sqrt_().add_(1e-8) for square in self.moments]

    def _with_grad(self, tensors: list[Tensor]) -> float:
        return sum(
            torch.dot(p.grad.reshape(-1), t.view(-1)).item()
            for p, t in zip(self.params, tensors, strict=True)
        )
