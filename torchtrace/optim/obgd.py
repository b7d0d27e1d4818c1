"""Overshooting-bounded gradient descent."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.adapter.optimizer import CompileMode, Reduction, TraceOptimizer
from torchtrace.optim.maths import Value, maximum, total
from torchtrace.optim.rule import RuleOptions, RuleState, Step
from torchtrace.optim.traces import accumulate


class ObGD(TraceOptimizer):
    """Shrinks any step that might overshoot its target (Elsayed et al., arXiv 2410.14606, 2024).

    With z ← d z + g and α = ``lr``::

        w ← w + α δ z / max(1, κ · max(|δ|, 1) · ‖α z‖₁)

    The published ``kappa`` for an actor is 3. See ``TraceOptimizer`` for the other arguments.
    """

    actor_options = (("kappa", 3.0),)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating"] = "accumulating",
        *,
        kappa: Scalar = 2.0,
        streams: int | None = None,
        reduction: Reduction = "mean",
        distributed: bool = True,
        compile: CompileMode = "auto",
    ) -> None:
        defaults = dict(lr=lr, gamma=gamma, lam=lam, trace=trace, kappa=kappa)
        super().__init__(
            params, defaults, streams=streams, reduction=reduction, distributed=distributed, compile=compile
        )

    @staticmethod
    def rule(step: Step, state: RuleState, options: RuleOptions) -> Value:
        scaled_trace = options.lr * accumulate(step, state, step.grad)
        overshoot = options.kappa * maximum(abs(step.td_error), 1.0) * total(abs(scaled_trace))
        return step.td_error / maximum(overshoot, 1.0) * scaled_trace
