import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.optim.helpers import flat, network
from torchtrace import TDLambda, per_stream_grads

STREAMS = 3


def value_of(model, features):
    return model(features)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("route", ["td_loss", "per_stream_grads"])
def test_streams_give_the_mean_of_single_stream_updates(build, route):
    model, twins = network(torch.float64), [network(torch.float64) for _ in range(STREAMS)]
    optimizer, singles = build(model.parameters(), streams=STREAMS), [build(t.parameters()) for t in twins]
    for _ in range(10):
        features, (target, next_value, carry) = torch.randn(STREAMS, 3), torch.rand(3, STREAMS)
        each = {"next_value": next_value, "carry": carry, "done": torch.rand(STREAMS) < 0.3}
        active = torch.rand(STREAMS) < 0.8
        for b, (twin, single) in enumerate(zip(twins, singles, strict=True)):
            twin.load_state_dict(model.state_dict())
            if active[b]:
                single.zero_grad()
                single.td_loss(twin(features[b]), target[b], **{k: v[b] for k, v in each.items()}).backward()
                single.step()
        if route == "td_loss":
            optimizer.zero_grad()
            optimizer.td_loss(model(features), target, active=active, **each).backward()
            optimizer.step()
        else:
            value, grads = per_stream_grads(model, value_of, features)
            optimizer.step(td_error=target - value, value=value, grads=grads, active=active, **each)
        assert_close(flat(model), torch.stack([flat(twin) for twin in twins]).mean(0), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "pick",
    [
        lambda net, obs, action: net(obs[None])[0][action],
        lambda net, obs, action: net(obs[None])[0, action],
        lambda net, obs, action: net(obs[None])[..., action],
    ],
)
def test_per_stream_grads_equal_a_loop_for_any_module(pick):
    tied = nn.Linear(4, 4)
    model = nn.Sequential(nn.Conv2d(1, 1, 2), nn.Flatten(), tied, nn.LayerNorm(4), tied)
    model[0].bias.requires_grad_(False)
    obs, actions = torch.randn(STREAMS, 1, 3, 3), torch.tensor([3, 0, 1])
    values, grads = per_stream_grads(model, pick, obs, actions)
    assert set(grads) == {p for p in model.parameters() if p.requires_grad}
    for b in range(STREAMS):
        value = pick(model, obs[b], actions[b]).sum()
        assert_close(values[b], value.detach())
        assert_close([g[b] for g in grads.values()], list(torch.autograd.grad(value, list(grads))))


def test_reset_traces_clears_the_streams_asked_for():
    model = network()
    optimizer = TDLambda(model.parameters(), 0.1, streams=STREAMS)
    optimizer.step(
        td_error=torch.ones(STREAMS), grads=per_stream_grads(model, value_of, torch.ones(STREAMS, 3))[1]
    )
    optimizer.reset_traces([True, False, True])
    assert (optimizer.trace_norm() > 0).tolist() == [False, True, False]
    optimizer.reset_traces()
    assert not optimizer.trace_norm().any()


def test_misuse_of_streams_is_refused(build):
    model, features, zeros = network(), torch.ones(STREAMS, 3), torch.zeros(STREAMS)
    optimizer, before = build(model.parameters(), streams=STREAMS), flat(model)
    grads, dutch = per_stream_grads(model, value_of, features)[1], {"value": zeros, "next_value": zeros}
    with pytest.raises(RuntimeError, match="per_stream_grads"):
        optimizer.step(td_error=zeros, **dutch)
    with pytest.raises(ValueError, match="streams=3"):
        optimizer.step(td_error=torch.zeros(2), grads=grads, **dutch)
    with pytest.raises(ValueError, match="streams=3"):
        build(model.parameters()).step(td_error=zeros, **dutch)
    with pytest.raises(FloatingPointError):
        optimizer.step(td_error=torch.tensor([1, math.nan, 1]), grads=grads, **dutch)
    optimizer.td_loss(model(features), zeros, next_value=zeros).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="clipping or unscaling"):
        optimizer.step()
    assert torch.equal(flat(model), before)


def test_grad_scaler_with_streams():
    results = []
    for enabled in (False, True):
        model, scaler = network(), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = TDLambda(model.parameters(), 0.1, streams=STREAMS)
        scaler.scale(optimizer.td_loss(model(torch.eye(3)), torch.ones(STREAMS))).backward()
        scaler.step(optimizer)
        results.append(flat(model))
    assert_close(*results)
