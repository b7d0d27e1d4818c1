import torch

from torchtrace import TraceOptimizer
from torchtrace.optim.traces import accumulate


class BoundedTD(TraceOptimizer):
    """Divides each weight's update by its recent size, and lets none move by more than ``lr``."""

    weight_state = ("trace", "size")

    def __init__(self, params, lr=1e-3, gamma=0.99, lam=0.8, trace="accumulating", beta=0.999, **settings):
        super().__init__(params, dict(lr=lr, gamma=gamma, lam=lam, trace=trace, beta=beta), **settings)

    @staticmethod
    def rule(step, state, options):
        update = step.td_error * accumulate(step, state, step.grad)
        state.size = torch.lerp(update.abs(), state.size, options.beta)
        return options.lr * torch.clamp(update / (state.size + 1e-8), -1, 1)
