import pytest
import torch

from torchtrace import TDLambda


@pytest.fixture
def weights():
    return torch.tensor([1.0, 2.0], requires_grad=True)


@pytest.fixture
def optimizer(weights):
    return TDLambda([weights], lr=0.5, gamma=1, lam=1)


def test_it_equals_half_the_squared_error_and_logs_as_a_plain_tensor(weights, optimizer):
    loss = optimizer.td_loss(weights.sum(), 7.0)
    assert loss.item() == 8
    assert f"{loss:.1f}" == "8.0"
    assert type(loss.detach()) is torch.Tensor


@pytest.mark.parametrize("target", [5.0, 9.0])
def test_backward_leaves_the_scaled_gradient_of_the_value(weights, optimizer, target):
    (optimizer.td_loss(weights.square().sum(), target) * 6 / 2).mean().backward()
    assert weights.grad.tolist() == [6, 12]


def test_the_error_survives_zero_grad_and_serves_one_step(weights, optimizer):
    loss = optimizer.td_loss(weights[0], 3.0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    assert weights.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=r"td_loss\(value, target\).*step\(td_error="):
        optimizer.step()


@pytest.mark.parametrize(
    "mix",
    [
        lambda loss, other: loss + other,
        lambda loss, other: other + loss,
        lambda loss, other: loss.add_(other),
        lambda loss, other: sum([other, loss]),
        lambda loss, other: torch.stack([other, loss]).mean(),
        lambda loss, other: loss * other,
        lambda loss, other: loss.sqrt(),
    ],
)
def test_another_term_is_refused_before_any_gradient_lands(weights, optimizer, mix):
    mixed = mix(optimizer.td_loss(weights[0], 3.0), weights.square().sum())
    with pytest.raises(RuntimeError, match="would enter the eligibility trace"):
        mixed.backward()
    assert weights.grad is None


def test_two_losses_cannot_share_a_step(weights, optimizer):
    optimizer.td_loss(weights[0], 3.0).backward()
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        optimizer.td_loss(weights[1], 3.0).backward()


def test_a_step_that_the_caller_drops_still_ends_its_episode(weights, optimizer):
    weights[0].backward()
    optimizer.step(td_error=0.0)
    optimizer.td_loss(weights[0], 9.0, done=True).backward()
    optimizer.zero_grad()
    optimizer.td_loss(weights[1], 4.0).backward()
    optimizer.step()
    assert weights.tolist() == [1, 3]


def test_misuse_names_its_cause(weights, optimizer):
    with pytest.raises(ValueError, match="prediction first"):
        optimizer.td_loss(torch.tensor(3.0), weights[0])
    with pytest.raises(ValueError, match="streams=2"):
        optimizer.td_loss(weights, torch.zeros(2))
    with pytest.raises(ValueError, match="next_value="):
        TDLambda([weights], 0.1, trace="dutch").td_loss(weights[0], 1.0)
    optimizer.td_loss(weights[0], 3.0).backward()
    with pytest.raises(RuntimeError, match="td_loss takes them"):
        optimizer.step(done=True)
