"""Overshooting-bounded gradient descent."""

from types import SimpleNamespace
from typing import Any, Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.base import TraceOptimizer
from torchtrace.optim.maths import Value, maximum, total
from torchtrace.optim.rule import Step
from torchtrace.optim.traces import accumulate


class ObGD(TraceOptimizer):
    """Shrinks any step that might overshoot its target (Elsayed et al., arXiv 2410.14606, 2024).

    With z ← d z + g and α = ``lr``::

        w ← w + α δ z / max(1, κ · max(|δ|, 1) · ‖α z‖₁)

    The published ``kappa`` for an actor is 3. See ``TraceOptimizer`` for the other arguments.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating"] = "accumulating",
        *,
        kappa: Scalar = 2.0,
        **settings: Any,
    ) -> None:
        super().__init__(params, dict(lr=lr, gamma=gamma, lam=lam, trace=trace, kappa=kappa), **settings)

    @staticmethod
    def rule(step: Step, state: SimpleNamespace, options: SimpleNamespace) -> Value:
        scaled_trace = options.lr * accumulate(step, state, step.grad)
        overshoot = options.kappa * maximum(abs(step.td_error), 1.0) * total(abs(scaled_trace))
        return step.td_error / maximum(overshoot, 1.0) * scaled_trace
