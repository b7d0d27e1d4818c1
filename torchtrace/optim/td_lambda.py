"""The textbook rule."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.adapter.optimizer import CompileMode, Reduction, TraceOptimizer
from torchtrace.optim.maths import Value, nonzero_or
from torchtrace.optim.rule import RuleOptions, RuleState, Step
from torchtrace.optim.traces import accumulate, dutch_update


class TDLambda(TraceOptimizer):
    """TD(λ) with a fixed step size α = ``lr`` (Sutton & Barto, chapter 12).

    With g the gradient of the value and d = γλ · carry::

        accumulating   z ← d z + g                    w ← w + α δ z
        replacing      z ← g where g ≠ 0, else d z    w ← w + α δ z
        dutch          e ← d e + (1 − d⟨e, g⟩) α g    w ← w + (δ + v − v_old) e − (v − v_old) α g

    Replacing traces are meant for binary features. For a linear model the Dutch trace is true online
    TD(λ). See ``TraceOptimizer`` for the other arguments.
    """

    trace_kinds = ("accumulating", "dutch", "replacing")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating", "dutch", "replacing"] = "accumulating",
        *,
        streams: int | None = None,
        reduction: Reduction = "mean",
        distributed: bool = True,
        compile: CompileMode = "auto",
    ) -> None:
        defaults = dict(lr=lr, gamma=gamma, lam=lam, trace=trace)
        super().__init__(
            params, defaults, streams=streams, reduction=reduction, distributed=distributed, compile=compile
        )

    @staticmethod
    def rule(step: Step, state: RuleState, options: RuleOptions) -> Value:
        if options.trace == "dutch":
            return dutch_update(step, state, options.lr * step.grad)
        if options.trace == "replacing":
            state.trace = nonzero_or(step.grad, step.decay * state.trace)
        else:
            accumulate(step, state, step.grad)
        return options.lr * step.td_error * state.trace
