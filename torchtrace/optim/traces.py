"""Pieces that the rules share: the kinds of trace, and the preconditioner."""

from torchtrace.optim.maths import Value, inner, running_mean, sqrt
from torchtrace.optim.rule import RuleOptions, RuleState, Step


def accumulate(step: Step, state: RuleState, grad: Value) -> Value:
    """Advance and return an accumulating trace: z ← d z + g."""
    state.trace = step.decay * state.trace + grad
    return state.trace


def precondition(step: Step, state: RuleState, options: RuleOptions) -> Value:
    """Advance ν̂, the bias-corrected average of g², and return 1/P = √ν̂ + eps."""
    state.count = options.beta * state.count + 1
    state.square_avg = running_mean(state.square_avg, step.grad * step.grad, state.count)
    return sqrt(state.square_avg) + options.eps


def dutch_update(step: Step, state: RuleState, scaled_grad: Value) -> Value:
    """Advance a Dutch trace e, given Ag, and return the weight change.

        e ← d e + (1 − d⟨e, g⟩) A g
        w ← w + (δ + v − v_old) e − (v − v_old) A g

    Written in terms of e − Ag, so that v_old drops out exactly on an episode's first step.
    """
    decayed = step.decay * state.trace
    earlier = decayed - inner(decayed, step.grad) * scaled_grad
    drift = step.value - state.old_value
    state.trace = earlier + scaled_grad
    state.old_value = step.next_value
    return step.td_error * state.trace + drift * earlier
