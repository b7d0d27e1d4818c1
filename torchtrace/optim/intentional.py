"""Intentional updates."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.adapter.optimizer import CompileMode, Reduction, TraceOptimizer
from torchtrace.optim.maths import Value, first_group, inner, maximum, minimum, running_mean, sqrt
from torchtrace.optim.rule import RuleOptions, RuleState, Step
from torchtrace.optim.traces import accumulate, precondition


class Intentional(TraceOptimizer):
    """Aims for a set change in the recent predictions (Sharifnassab et al., arXiv 2604.19033).

    With z ← d z + g, and hats for bias-corrected averages: ν̂ of g² (decay ``beta``), ŝ of ⟨g, Pg⟩
    (decay γλ, the first group's) and ĉ of δ² (decay ``beta_clip``)::

        P = 1 / (√ν̂ + eps)      δ̃ = δ clipped to ±clip · √ĉ
        w ← w + lr · δ̃ P z / max(√(ŝ ⟨z, Pz⟩), eps)

    ``actor=True`` also divides δ̃ by the average of |δ̃|. The published ``lr`` is 0.25 for action values,
    0.5 for a critic and 0.05 for an actor. See ``TraceOptimizer`` for the other arguments.
    """

    weight_state = ("trace", "square_avg")
    scalar_state = ("count", "trace_count", "error_count", "sensitivity_avg", "error_square_avg", "error_avg")
    actor_options = (("lr", 0.05), ("actor", True))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.25,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating"] = "accumulating",
        *,
        beta: Scalar = 0.999,
        beta_clip: Scalar = 0.9998,
        clip: Scalar = 20.0,
        eps: Scalar = 1e-8,
        actor: bool = False,
        streams: int | None = None,
        reduction: Reduction = "mean",
        distributed: bool = True,
        compile: CompileMode = "auto",
    ) -> None:
        own = dict(beta=beta, beta_clip=beta_clip, clip=clip, eps=eps, actor=actor)
        defaults = dict(lr=lr, gamma=gamma, lam=lam, trace=trace, **own)
        super().__init__(
            params, defaults, streams=streams, reduction=reduction, distributed=distributed, compile=compile
        )

    @staticmethod
    def rule(step: Step, state: RuleState, options: RuleOptions) -> Value:
        trace, divisor = accumulate(step, state, step.grad), precondition(step, state, options)
        state.trace_count = first_group(options.gamma) * first_group(options.lam) * state.trace_count + 1
        sensitivity = inner(step.grad, step.grad / divisor)
        state.sensitivity_avg = running_mean(state.sensitivity_avg, sensitivity, state.trace_count)

        state.error_count = options.beta_clip * state.error_count + 1
        state.error_square_avg = running_mean(
            state.error_square_avg, step.td_error * step.td_error, state.error_count
        )
        bound = options.clip * sqrt(state.error_square_avg)
        error = minimum(maximum(step.td_error, -bound), bound)
        if options.actor:
            state.error_avg = running_mean(state.error_avg, abs(error), state.error_count)
            error = error / maximum(state.error_avg, options.eps)

        direction = trace / divisor
        reach = maximum(sqrt(state.sensitivity_avg * inner(trace, direction)), options.eps)
        return options.lr * (error / reach) * direction
