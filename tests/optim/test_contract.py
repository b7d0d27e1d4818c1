"""What a member of torch.optim is expected to do, for every rule."""

import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchtrace import NormalizedTDLambda, TDLambda

BUILDERS = {
    "TDLambda": partial(TDLambda, lr=0.02),
    "TDLambda-dutch": partial(TDLambda, lr=0.02, trace="dutch"),
    "Normalized": NormalizedTDLambda,
    "Normalized-dutch": partial(NormalizedTDLambda, trace="dutch"),
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


def network(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def loss_at(model, optimizer, t, **arguments):
    """The loss of step ``t`` of a fixed stream of experience."""
    weight = next(model.parameters())
    features = torch.randn(3, generator=torch.Generator().manual_seed(t)).to(weight)
    return optimizer.td_loss(model(features), math.sin(t), next_value=math.cos(t), **arguments)


def train(model, optimizer, steps):
    for t in steps:
        optimizer.zero_grad()
        loss_at(model, optimizer, t).backward()
        optimizer.step()
    return flat(model)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_reloaded_optimizer_continues_exactly(build, dtype):
    model, twin = network(dtype), network(dtype)
    optimizer, restored = build(model.parameters()), build(twin.parameters(), lam=0.1)
    train(model, optimizer, range(4))
    twin.load_state_dict(model.state_dict())
    restored.load_state_dict(through_disk(optimizer.state_dict()))
    assert_close(restored.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    assert torch.equal(train(twin, restored, range(4, 8)), train(model, optimizer, range(4, 8)))


def test_low_precision_weights_keep_an_exact_trace_and_count():
    weight = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    optimizer, restored = TDLambda([weight], 0.1, gamma=1, lam=0.001), TDLambda([weight], 0.1)
    for step in range(257):
        weight.grad = torch.full_like(weight, step >= 255)
        optimizer.step(td_error=0.0)
    restored.load_state_dict(through_disk(optimizer.state_dict()))
    assert restored.state[weight]["trace"] == torch.tensor(1.001)
    assert restored.state["shared"]["step"] == 257


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("place", ["td_error", "grad"])
def test_non_finite_input_raises_and_changes_nothing(build, bad, place):
    model = network()
    optimizer = build(model.parameters())
    weights, state = train(model, optimizer, range(3)), through_disk(optimizer.state_dict()["state"])
    model[0].bias.grad[2] = bad if place == "grad" else 0
    with pytest.raises(FloatingPointError, match="not finite"):
        optimizer.step(td_error=bad if place == "td_error" else 1.0, value=0.0, next_value=0.0, done=True)
    assert torch.equal(flat(model), weights)
    assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"lam": 1.1}, {"gamma": math.nan}, {"trace": "x"}, {"streams": 0}]
)
def test_bad_options_are_named(build, bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        build(network().parameters(), **bad)
