"""The gradient correction that QRC(λ) and TDRC(λ) share (Elelimy et al., 2025).

A second network h, with weights θ, estimates the TD error. With g = ∇v, and d = γλ or 0 after a cut::

    z ← ρ(d z + g)        y ← ρ(d y + ∇h)        k ← ρ(d k + h)
    w ← w + α [δz + d k_before g − γ′k g′]       θ ← θ + α_h [δy − h∇h − βθ]
"""

from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import Tensor, nn

from torchtrace.agents import Agent, Descent, DescentOptions, Fraction, Network, Now, Weights, weighted

NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CorrectionOptions(DescentOptions):
    default_optimizer = "sgd"

    lam: Fraction = 0.8
    h_step: NotNegative = 1.0
    beta: NotNegative = 1.0


class CorrectionState(NamedTuple):
    z: Weights
    y: Weights
    k: Tensor
    optimizer: dict[str, Any]
    h_optimizer: dict[str, Any]


class Transition(NamedTuple):
    """Each tensor has a row for each environment. A pair is a value and its gradient."""

    td_error: Tensor
    grads: Weights
    next_grads: Weights
    h: tuple[Tensor, Weights]
    carry: Tensor | float = 1.0
    ratio: Tensor | float = 1.0


class Correction:
    def __init__(self, agent: Agent, network: Network, outputs: int) -> None:
        self.network, self.h = network, agent.add_network("h", outputs)
        # An h of 0 corrects nothing, so learning starts as without it.
        for layer in [part for part in self.h.module.modules() if isinstance(part, nn.Linear)][-1:]:
            for weight in layer.parameters():
                nn.init.zeros_(weight)
        self.descent, self.h_descent = Descent(network, agent.options), Descent(self.h, agent.options)

    def init(self, agent: Agent) -> CorrectionState:
        return CorrectionState(
            agent.blank_traces(self.network), agent.blank_traces(self.h), agent.zeros(), {}, {}
        )

    def step(
        self, weights: Weights, state: CorrectionState, numbers: Any, now: Now, transition: Transition
    ) -> tuple[Weights, CorrectionState]:
        td_error, grads, next_grads, (h, h_grads), carry, ratio = transition
        # A first time step has no transition, so it clears the traces and changes nothing.
        active = (~now.first).to(h.dtype)
        ratio, decay = active * ratio, active * numbers.gamma * numbers.lam * carry
        z = weighted((ratio * decay, state.z), (ratio, grads), decays=True)
        y = weighted((ratio * decay, state.y), (ratio, h_grads), decays=True)
        k = ratio * (decay * state.k + h)

        ahead = numbers.gamma * k.masked_fill(now.terminated, 0)
        change = weighted((td_error, z), (decay * state.k, grads), (-ahead, next_grads))
        theta = {key: weights[key] for key in y}
        h_change = weighted((td_error, y), (-active * h, h_grads), (-active * numbers.beta, theta))
        h_lr = numbers.h_step * numbers.current["learning_rate"]
        weights, optimizer = self.descent.follow(weights, state.optimizer, change, numbers, ~now.first)
        weights, h_optimizer = self.h_descent.follow(
            weights, state.h_optimizer, h_change, numbers, ~now.first, h_lr
        )
        return weights, CorrectionState(z, y, k, optimizer, h_optimizer)
