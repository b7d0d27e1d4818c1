"""Users' rules, against the same formula on one flat tensor."""

import pytest
import torch
from torch.testing import assert_close

from torchtrace import TraceOptimizer
from torchtrace.optim.maths import total

FORMULAS = {
    "alpha": lambda g: torch.add(g, g, alpha=10),
    "norm": lambda g: g / g.norm() + g / torch.linalg.vector_norm(g, 1),
    "mean": lambda g: g - g.mean() + torch.std(g),
    "shifted sum": lambda g: g * total(g + 1) / g.numel(),
    "extremes": lambda g: g / g.abs().max() + g.min() + torch.max(g, -g),
    "dot": lambda g: g * torch.dot(g, g.sign()) / 1e3,
    "elementwise": lambda g: torch.where(g > 0, g.tanh(), g**2).clamp(min=0.1) * (g != 0).float(),
    "softmax": lambda g: torch.nn.functional.softplus(g, beta=2) + g.softmax(0),
    "number": lambda g: 0.5,
}


def optimizer_of(formula, params, **settings):
    class Own(TraceOptimizer):
        @staticmethod
        def rule(step, state, options):
            return formula(step.grad)

    return Own(params, dict(lr=1, gamma=1, lam=1, trace="accumulating"), **settings)


@pytest.mark.parametrize("streams", [None, 2])
@pytest.mark.parametrize("shapes", [[(3,)], [(3,), (2, 3), ()], [(5,), (200, 200), (7,), (3,)]])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_rule_sees_one_vector_at_every_size(name, shapes, streams):
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    grads = {param: torch.randn((streams,) * bool(streams) + param.shape) for param in params}
    optimizer_of(FORMULAS[name], params, streams=streams).step(td_error=1.0, grads=grads)
    flat = torch.cat([grad.reshape(streams or 1, -1) for grad in grads.values()], 1)
    expected = torch.stack([0 * row + FORMULAS[name](row) for row in flat]).mean(0)
    assert_close(torch.cat([param.flatten() for param in params]), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("formula", [lambda g: g.mul_(2), lambda g: g if g > 0 else -g])
def test_what_a_rule_cannot_do_is_refused(formula):
    weight = torch.zeros(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"in place|cannot branch"):
        optimizer_of(formula, [weight]).step(td_error=1.0, grads={weight: torch.ones(2)})


class TwoTraces(TraceOptimizer):
    weight_state = ("trace", "slow", "lasting")
    scalar_state = ("age",)
    episodic_state = ("slow", "age")

    @staticmethod
    def rule(step, state, options):
        state.trace, state.slow, state.lasting = (
            held + step.grad for held in (state.trace, state.slow, state.lasting)
        )
        state.age += 1
        return 0 * step.grad


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("by_reset", [False, True])
def test_episodic_state_ends_with_its_episode(by_reset, compile):
    weight, ends = torch.zeros(1, requires_grad=True), torch.tensor([True, False, False])
    optimizer = TwoTraces(
        [weight], dict(lr=1, gamma=1, lam=1, trace="accumulating"), streams=3, compile=compile
    )
    active = torch.tensor([True, True, False])
    optimizer.step(td_error=1.0, grads={weight: torch.ones(3, 1)}, done=ends & (not by_reset), active=active)
    optimizer.reset_traces(ends & by_reset)
    state = {
        name: optimizer.state[weight][name].flatten().tolist() for name in ("trace", "slow", "age", "lasting")
    }
    assert state == {"trace": [0, 1, 0], "slow": [0, 1, 0], "age": [0, 1, 0], "lasting": [1, 1, 0]}


def test_state_that_is_not_declared_is_refused():
    class Forgetful(TraceOptimizer):
        @staticmethod
        def rule(step, state, options):
            state.momentum = step.grad

    optimizer = Forgetful(
        [torch.zeros(1, requires_grad=True)], dict(lr=1, gamma=1, lam=1, trace="accumulating")
    )
    with pytest.raises(AttributeError, match="sets 'momentum'"):
        optimizer.step(td_error=1.0)
