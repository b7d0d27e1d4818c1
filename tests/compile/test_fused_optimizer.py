import math

import pytest
import torch
from torch.testing import assert_close

from tests.optim.helpers import flat, loss_at, network, through_disk
from torchtrace import NormalizedTDLambda
from torchtrace.optim import fused


def test_the_update_compiles_itself_midway_and_stays_the_same_rule(monkeypatch):
    monkeypatch.setattr(fused, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(fused, "_WORK_BEFORE_COMPILING", 3 * 26)
    results = []
    for mode in (False, "auto"):
        model = network()
        groups = [{"params": model[0].parameters(), "lam": 0.3}, {"params": model[2].parameters()}]
        optimizer = NormalizedTDLambda(groups, trace="dutch", compile=mode)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for t in range(10):
            optimizer.zero_grad()
            loss_at(model, optimizer, t, done=t == 5, carry=0.5 * (t % 3)).backward()
            model[0].bias.grad = None if t == 7 else model[0].bias.grad
            optimizer.step()
            scheduler.step()
        results.append((flat(model), through_disk(optimizer.state_dict()["state"])))
    assert_close(*results)
    assert optimizer._engines._fused._call.seconds > 0

    with pytest.raises(FloatingPointError):
        optimizer.step(td_error=math.inf, value=0.0, next_value=0.0)
    assert_close((flat(model), optimizer.state_dict()["state"]), results[1], rtol=0, atol=0)
    stale = model(torch.ones(3))
    optimizer.step(td_error=1.0, value=0.0, next_value=0.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
