import pytest
import torch

from torchtrace import TDLambda


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(("reduction", "scale"), [("sum", 1), ("mean", 1 / 3)])
def test_each_stream_has_its_own_gamma_and_lambda(compile, reduction, scale):
    torch.manual_seed(0)
    gamma, lam = torch.tensor([0.0, 0.5, 0.9]), torch.tensor([1.0, 0.8, 0.3])
    weights = torch.nn.Parameter(torch.zeros(4))
    optimizer = TDLambda([weights], 0.1, gamma, lam, streams=3, reduction=reduction, compile=compile)
    expected, traces = torch.zeros(4), torch.zeros(3, 4)
    for _ in range(20):
        grads, errors, done = torch.randn(3, 4), torch.randn(3), torch.rand(3) < 0.2
        optimizer.step(td_error=errors, done=done, grads={weights: grads})
        traces = (gamma * lam)[:, None] * traces + grads
        expected += 0.1 * scale * errors @ traces
        traces[done] = 0
    torch.testing.assert_close(weights.detach(), expected)
