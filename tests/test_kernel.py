"""What is particular to the optimizers' CPU kernel. All of ``tests/optim`` runs on it too."""

import pytest
import torch
from torch.testing import assert_close

from tests.optim.helpers import BUILDERS
from torchtrace import Intentional, TDLambda
from torchtrace.optim.kernel import engine


def weights_after_steps(build, streams=None, **options):
    """Three groups, with parameters that are empty, scalar, and several rows long."""
    torch.manual_seed(0)
    params = [torch.zeros(shape, requires_grad=True) for shape in [(3, 5000), (), (0,), (7,), (9, 4100)]]
    groups = [
        {"params": params[:2], "lam": 0.3},
        {"params": params[2:4], "gamma": 0.5},
        {"params": params[4:]},
    ]
    optimizer, lead = build(groups, streams=streams, **options), (streams,) * bool(streams)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for t in range(6):
        grads = {param: torch.randn(*lead, *param.shape, 2)[..., 0] / 200 for param in params[t % 2 :]}
        numbers = dict(zip(("td_error", "value", "next_value", "carry"), torch.rand(4, *lead), strict=True))
        optimizer.step(grads=grads, done=t == 3, **numbers)
        scheduler.step()
    return params


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_the_kernel_is_the_rule(build):
    assert_close(weights_after_steps(build, compile=True), weights_after_steps(build, compile=False))


@pytest.mark.parametrize("streams", [None, 3])
def test_threads_change_nothing(streams, monkeypatch):
    alone = weights_after_steps(Intentional, streams, compile=True)
    assert_close(alone, weights_after_steps(Intentional, streams, compile=False))
    monkeypatch.setattr(engine, "_WEIGHTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_close(weights_after_steps(Intentional, streams, compile=True), alone, rtol=0, atol=0)


def test_it_follows_tensors_whose_memory_moves():
    weight = torch.zeros(3, requires_grad=True)
    optimizer = TDLambda([weight], lr=1, gamma=0.5, lam=1, compile=True)
    optimizer.step(td_error=1.0, grads={weight: torch.ones(3)})
    weight.data = weight.data.clone()
    optimizer.state[weight]["trace"].share_memory_()
    optimizer.step(td_error=1.0, grads={weight: torch.ones(3, dtype=torch.float64)})
    assert weight.tolist() == [2.5] * 3
    assert optimizer.state[weight]["trace"].tolist() == [1.5] * 3


@pytest.mark.parametrize("resized", ["weight", "grad"])
def test_a_tensor_that_changes_size_is_refused(resized):
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    optimizer = TDLambda([weight], lr=1, compile=True)
    optimizer.step(td_error=1.0)
    (weight if resized == "weight" else weight.grad).data = torch.zeros(2)
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape"):
        optimizer.step(td_error=1.0)


def test_an_option_that_is_not_a_number_may_change_too():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = TDLambda([weight], lr=1, gamma=1, lam=1)
    optimizer.step(td_error=0.0, grads={weight: torch.ones(1)})
    optimizer.param_groups[0]["trace"] = "replacing"
    optimizer.step(td_error=1.0, grads={weight: torch.ones(1)})
    assert weight.item() == 1


def test_gradients_need_not_be_plain_memory():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    optimizer = TDLambda([first, second], lr=1, lam=0)
    optimizer.step(td_error=1.0, grads={first: second.detach(), second: first.detach()})
    assert (first.item(), second.item()) == (2, 2)
    first.sgn().sum().backward()
    second.grad = torch.tensor([1j]).conj().imag
    optimizer.step(td_error=1.0)
    assert (first.item(), second.item()) == (2, 1)


@pytest.mark.parametrize("replace", [torch.Tensor.clone, torch.Tensor.half])
def test_state_and_groups_may_be_edited(replace):
    params = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    optimizer = TDLambda([{"params": params, "note": 1.0}], lr=1, gamma=0.5, lam=1, streams=2)
    edits = [
        lambda: optimizer.state[params[0]].update(visits=0),
        lambda: optimizer.add_param_group({"params": []}),
        lambda: optimizer.param_groups[0].pop("note"),
        lambda: setattr(trace := optimizer.state[params[0]]["trace"], "data", replace(trace.data)),
    ]
    for edit in [lambda: None, *edits]:
        edit()
        optimizer.step(td_error=torch.ones(2), grads=dict.fromkeys(params, torch.ones(2, 2)))
    assert torch.cat(params).tolist() == [1 + 1.5 + 1.75 + 1.875 + 1.9375] * 4


def test_a_users_rule_runs_its_python_every_step_unless_compiled(caplog):
    class Picky(TDLambda):
        boost = 1

        @staticmethod
        def rule(step, state, options):
            return step.grad * (0 if step.td_error == 2 else Picky.boost)

    weight = torch.zeros(1, requires_grad=True)
    optimizer = Picky([weight], lr=1)
    for number in (1.0, 2.0, 3.0):
        Picky.boost = number
        optimizer.step(td_error=number, grads={weight: torch.ones(1)})
    assert weight.item() == 4
    Picky([weight], lr=1, compile=True).step(td_error=1.0, grads={weight: torch.ones(1)})
    assert weight.item() == 7
    assert "runs on tensors, as it cannot be made a kernel: it reads or branches on a value" in caplog.text
