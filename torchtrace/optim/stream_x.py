"""The Stream-X rule."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.adapter.optimizer import CompileMode, Reduction, TraceOptimizer
from torchtrace.optim.maths import Value, maximum
from torchtrace.optim.rule import RuleOptions, RuleState, Step
from torchtrace.optim.traces import accumulate


class StreamX(TraceOptimizer):
    """Divides each weight's update by its recent peak (Elsayed et al., arXiv 2410.14606, 2026 revision).

    With z ← d z + g, no weight moves by more than ``lr`` in a step::

        m ← max(β m, |δ z|)      w ← w + lr · δ z / (m + eps)

    The peak m outlasts episodes. The published ``lr`` for an actor is 1e-4. See ``TraceOptimizer``
    for the other arguments.
    """

    weight_state = ("trace", "peak")
    actor_options = (("lr", 1e-4),)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 3e-4,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating"] = "accumulating",
        *,
        beta: Scalar = 0.99995,
        eps: Scalar = 1e-8,
        streams: int | None = None,
        reduction: Reduction = "mean",
        distributed: bool = True,
        compile: CompileMode = "auto",
    ) -> None:
        defaults = dict(lr=lr, gamma=gamma, lam=lam, trace=trace, beta=beta, eps=eps)
        super().__init__(
            params, defaults, streams=streams, reduction=reduction, distributed=distributed, compile=compile
        )

    @staticmethod
    def rule(step: Step, state: RuleState, options: RuleOptions) -> Value:
        update = step.td_error * accumulate(step, state, step.grad)
        state.peak = maximum(options.beta * state.peak, abs(update))
        return options.lr * update / (state.peak + options.eps)
