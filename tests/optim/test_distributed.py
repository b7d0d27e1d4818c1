import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.optim.helpers import BUILDERS, features_at, flat, network


@pytest.mark.parametrize("engine", ["tensors"], indirect=True)
def test_two_ranks_stay_equal_and_match_two_streams(tmp_path):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.optim.ranks", tmp_path]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2], env=loopback) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert_close(first, second, rtol=0, atol=0)

    for name, build in BUILDERS.items():
        model = network(torch.float64)
        optimizer = build(model.parameters(), streams=2)
        for times in torch.arange(12).view(6, 2).tolist():
            values = model(torch.stack([features_at(t, model[0].weight) for t in times]))
            targets, next_values = [math.sin(t + 1) for t in times], [math.cos(t) for t in times]
            optimizer.zero_grad()
            optimizer.td_loss(values, targets, next_value=next_values).backward()
            optimizer.step()
        assert_close(first[name], flat(model), rtol=0, atol=1e-10)
