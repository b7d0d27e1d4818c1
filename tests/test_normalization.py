import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchtrace.nets.normalization import RewardScale, RunningMoments


@pytest.mark.parametrize("batch", [1, 5])
def test_running_moments_equal_those_of_all_the_data(batch):
    data, moments = 100 + torch.randn(200, 3), RunningMoments((3,))
    for rows in data.split(batch):
        moments.update(rows)
    assert_close(moments.mean, data.mean(0))
    assert_close(moments.variance, data.var(0, correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_the_reward_scale_is_the_deviation_of_the_discounted_sum(size):
    scale = RewardScale(1, gamma=0.5)
    for reward, first in [(0, True), (4, False), (2, False), (0, True), (1, False)]:
        scale.update(torch.tensor([size * reward]), torch.tensor([first]))
    assert scale().item() == pytest.approx(size * np.std([0, 4, 4, 0, 1]), rel=1e-5)
