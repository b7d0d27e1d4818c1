"""TD(λ) whose step size is the share of the error that a step corrects."""

from typing import Literal

from torch.optim.optimizer import ParamsT

from torchtrace._checks import Scalar
from torchtrace.optim.adapter.optimizer import CompileMode, Reduction, TraceOptimizer
from torchtrace.optim.maths import Value, inner, maximum, running_mean
from torchtrace.optim.rule import RuleOptions, RuleState, Step
from torchtrace.optim.traces import accumulate, dutch_update, precondition

# Where the value hardly depends on the weights, moving it by lr·δ would take an enormous step.
# So ⟨g, Pg⟩ counts as no less than this share of its running mean, and no less than the square of it.
_FLOOR = 1e-3


class NormalizedTDLambda(TraceOptimizer):
    """TD(λ) with a per-weight step size A chosen so that, at λ = 0, the value moves by ``lr`` · δ.

    With g the gradient of the value, d = γλ · carry and ν̂ the bias-corrected average of g²::

        P = 1 / (√ν̂ + eps)      A = lr · P / ⟨g, Pg⟩
        accumulating   e ← d e + A g                  w ← w + δ e
        dutch          e ← d e + (1 − d⟨e, g⟩) A g    w ← w + (δ + v − v_old) e − (v − v_old) A g

    ``beta`` is the decay of that average. See ``TraceOptimizer`` for the other arguments.
    """

    trace_kinds = ("accumulating", "dutch")
    weight_state = ("trace", "square_avg")
    scalar_state = ("count", "sensitivity_avg")
    actor_options = (("lr", 0.05),)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.2,
        gamma: Scalar = 0.99,
        lam: Scalar = 0.8,
        trace: Literal["accumulating", "dutch"] = "accumulating",
        *,
        beta: Scalar = 0.999,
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
        direction = step.grad / precondition(step, state, options)
        sensitivity = inner(step.grad, direction)
        state.sensitivity_avg = running_mean(state.sensitivity_avg, sensitivity, state.count)
        floor = _FLOOR * maximum(state.sensitivity_avg, _FLOOR)
        scaled_grad = options.lr / maximum(sensitivity, floor) * direction
        if options.trace == "dutch":
            return dutch_update(step, state, scaled_grad)
        return step.td_error * accumulate(step, state, scaled_grad)
