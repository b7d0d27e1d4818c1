"""What a member of torch.optim is expected to do, for every rule."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.optim.helpers import features_at, flat, fresh_weights, loss_at, network, through_disk, train
from torchtrace import ObGD, TDLambda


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
    assert restored.state[weight]["step"] == 257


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


def test_splitting_the_parameters_into_groups_changes_nothing(build):
    model = network()
    optimizer = build(model[0].parameters())
    optimizer.add_param_group({"params": model[2].parameters()})
    assert_close(train(model, optimizer, range(6)), fresh_weights(build, range(6)))


def test_groups_have_their_own_lr_and_lam(build):
    still, short, long = (torch.zeros(1, requires_grad=True) for _ in range(3))
    optimizer = build([{"params": [still], "lr": 0}, {"params": [short], "lam": 0}, {"params": [long]}])
    (still + short + long).backward()
    optimizer.step(td_error=0.0, value=0.0, next_value=0.0)
    optimizer.zero_grad()
    optimizer.step(td_error=1.0, value=0.0, next_value=0.0)
    assert still == short == 0 < long
    with pytest.raises(ValueError, match="only lr, gamma and lam may differ"):
        TDLambda([{"params": [short]}, {"params": [long], "trace": "dutch"}], 0.1)


def test_a_group_added_later_learns_and_the_rest_keep_their_state(build):
    model = network()
    optimizer = build(model[2].parameters())
    before = train(model, optimizer, range(3))
    state = copy.deepcopy(optimizer.state[model[2].weight])
    optimizer.add_param_group({"params": model[0].parameters()})
    optimizer.trace_norm()
    assert_close(optimizer.state[model[2].weight], state, rtol=0, atol=0)
    model.zero_grad()
    assert (train(model, optimizer, range(3, 6)) != before).all()


def test_frozen_parameters_stay_put_and_thaw_with_no_trace(build):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, range(3))
    frozen = flat(model[0].requires_grad_(False))
    train(model, optimizer, range(3, 6))
    assert torch.equal(flat(model[0]), frozen)
    assert model[0].weight not in optimizer.state
    model.requires_grad_(True).zero_grad()
    optimizer.step(td_error=1.0, value=0.0, next_value=0.0)
    assert torch.equal(flat(model[0]), frozen)


def test_a_missing_gradient_counts_as_zero(build):
    results = []
    for blank in (lambda p: None, torch.zeros_like):
        model = network()
        optimizer = build(model.parameters())
        train(model, optimizer, range(2))
        weight = model[0].weight
        results.append(
            train(model, optimizer, range(2, 4), lambda w=weight, b=blank: setattr(w, "grad", b(w)))
        )
    assert torch.equal(*results)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_weight_is_one_weight(build):
    results = []
    for copies in (1, 2):
        torch.manual_seed(0)
        layer, head = nn.Linear(3, 3), nn.Linear(3, 1)
        model = nn.Sequential(layer, nn.Tanh(), layer, head)
        results.append(train(model, build([*layer.parameters()] * copies + [*head.parameters()]), range(4)))
    assert torch.equal(*results)


@pytest.mark.parametrize("rows", [5, 40_000])
def test_sparse_gradients_equal_dense_ones(build, rows):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(rows, 2, sparse=sparse), nn.Linear(2, 1))
        optimizer = build(model.parameters())
        for state in (0, 3, 0, 1):
            optimizer.zero_grad()
            optimizer.td_loss(model(torch.tensor(state)), 1.0, next_value=0.5).backward()
            optimizer.step()
        results.append(flat(model))
    assert_close(*results)


def test_schedulers_set_the_step_size(build):
    model, twin = network(), network()
    optimizer, by_hand = build(model.parameters()), build(twin.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.25)
    for t in range(4):
        assert torch.equal(train(model, optimizer, [t]), train(twin, by_hand, [t]))
        scheduler.step()
        by_hand.param_groups[0]["lr"] *= 0.25
    assert not torch.equal(flat(model), fresh_weights(build, range(4)))


def test_closures_and_hooks(build):
    model, calls = network(), []
    optimizer = build(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    for t in range(3):

        def closure(t=t):
            optimizer.zero_grad()
            loss_at(model, optimizer, t).backward()
            return t

        with torch.no_grad():
            assert optimizer.step(closure) == t
    assert calls == ["pre", "post"] * 3
    assert torch.equal(flat(model), fresh_weights(build, range(3)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_continues_exactly_and_apart(build, clone):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, range(3))
    copied = train(*clone((model, optimizer)), range(3, 6))
    assert torch.equal(copied, train(model, optimizer, range(3, 6)))
    assert torch.equal(copied, fresh_weights(build, range(6)))


def test_loading_shares_no_memory_with_its_source(build):
    model, twin = network(), network()
    optimizer, restored = build(model.parameters(), lam=np.float64(0.8)), build(twin.parameters())
    train(model, optimizer, range(3))
    saved = through_disk(optimizer.state_dict())
    restored.load_state_dict(optimizer.state_dict())
    train(twin, restored, range(3))
    assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_state_that_does_not_fit_is_refused(build):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, range(2))
    saved = optimizer.state_dict()
    other = TDLambda(model.parameters(), 0.1) if isinstance(optimizer, ObGD) else ObGD(model.parameters())
    for target, state, cause in [
        (build(model.parameters(), streams=2), saved, "has shape"),
        (build(list(model.parameters())[::-1]), saved, "has shape"),
        (other, saved, "was saved by"),
        (optimizer, torch.optim.Adam(model.parameters()).state_dict(), "another optimizer"),
        (optimizer, {**saved, "format": 99}, "newer torchtrace"),
    ]:
        with pytest.raises(ValueError, match=cause):
            target.load_state_dict(state)


def test_converting_the_model_keeps_the_traces(build):
    model = network()
    optimizer = build(model.parameters())
    train(model, optimizer, range(3))
    weights = train(model.double(), optimizer, range(3, 6))
    assert optimizer.state[model[0].weight]["trace"].dtype == torch.float64
    assert_close(weights.float(), fresh_weights(build, range(6)), rtol=1e-4, atol=1e-5)


def test_bfloat16_weights_have_float32_traces_and_follow_the_same_path(build):
    model = network(torch.bfloat16)
    optimizer = build(model.parameters())
    assert_close(train(model, optimizer, range(3)).float(), fresh_weights(build, range(3)), rtol=0, atol=0.02)
    assert optimizer.state[model[0].weight]["trace"].dtype == torch.float32


@pytest.mark.parametrize("unscale", [False, True])
def test_autocast_and_grad_scaler(build, unscale):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = build(model.parameters())
    for t in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_at(model, optimizer, t)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_close(flat(model), fresh_weights(build, range(4)), rtol=0, atol=3e-3)


@pytest.mark.parametrize("done", [False, True])
def test_an_overflow_skips_the_update_but_time_still_passes(build, done):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = build(model.parameters())
    weights, norm = train(model, optimizer, range(3)), optimizer.trace_norm()
    optimizer.zero_grad()
    scaler.scale(loss_at(model, optimizer, 3, done=done)).backward()
    model[0].bias.grad[0] = math.inf
    scaler.step(optimizer)
    assert torch.equal(flat(model), weights)
    assert_close(optimizer.trace_norm(), norm * 0.99 * 0.8 * (not done))


def test_clipping_acts_on_the_gradient_of_the_value(build):
    model, twin = network(), network()
    optimizer, by_hand = build(model.parameters()), build(twin.parameters())
    for t in range(3):
        train(model, optimizer, [t], lambda: nn.utils.clip_grad_value_(model.parameters(), 0.05))
        value = twin(features_at(t, twin[0].weight))
        grads = {
            p: torch.autograd.grad(value, p, retain_graph=True)[0].clamp(-0.05, 0.05)
            for p in twin.parameters()
        }
        by_hand.step(td_error=math.sin(t + 1) - value, value=value, next_value=math.cos(t), grads=grads)
    assert_close(flat(model), flat(twin))


def test_a_compiled_model(build):
    model = torch.compile(network(), backend="aot_eager")
    assert_close(train(model, build(model.parameters()), range(4)), fresh_weights(build, range(4)))


def test_a_step_reads_no_value_from_the_device(build):
    # Meta tensors have no values, so any read, which on a GPU would be a sync, raises.
    model = network().to("meta")
    optimizer = build(model.parameters())
    for done in (False, torch.zeros((), dtype=torch.bool, device="meta")):
        loss_at(model, optimizer, 0, done=done, carry=torch.ones((), device="meta")).backward()
        optimizer.step()
    assert optimizer.state[model[0].weight]["trace"].is_meta


@pytest.mark.cuda
def test_cuda_matches_the_cpu_without_a_sync(build):
    model = network().cuda()
    optimizer = build(model.parameters())
    assert_close(
        train(model, optimizer, range(4)).cpu(), fresh_weights(build, range(4)), rtol=1e-4, atol=1e-5
    )
    features = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.td_loss(model(features), 1.0, next_value=0.0).backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
