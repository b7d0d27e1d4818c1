import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchtrace.nets.normalization import Moments, RewardScale

CPU = torch.device("cpu")


@pytest.mark.parametrize(("scale", "offset"), [(1, 100), (1e-30, 0), (1e30, 3)])
@pytest.mark.parametrize("batch", [1, 5])
def test_running_moments_equal_those_of_all_the_data(batch, scale, offset):
    data, moments = scale * (offset + torch.randn(200, 3)), Moments.empty((3,), torch.float32, CPU)
    for rows in data.split(batch):
        moments = moments.updated(rows)
    exact = data.double()
    assert_close(
        moments.standardised(data).double(), (exact - exact.mean(0)) / exact.std(0, False), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("batch", [1, 3])
def test_a_constant_is_standardised_to_zero(batch):
    data, moments = torch.full((batch, 1), 0.1), Moments.empty((1,), torch.float32, CPU)
    assert not moments.updated(data).updated(data).standardised(data).any()


@pytest.mark.parametrize("size", [1e-30, 1e-4, 1.0, 1e30])
def test_the_reward_scale_is_the_deviation_of_the_discounted_sum(size):
    scale = RewardScale.empty(1, CPU)
    for reward, first in [(0, True), (4, False), (2, False), (0, True), (1, False)]:
        scale = scale.updated(torch.tensor([size * reward]), torch.tensor([first]), gamma=0.5)
    assert scale.unit.item() / size == pytest.approx(np.std([0, 4, 4, 0, 1]), rel=1e-5)
