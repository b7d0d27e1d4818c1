import pytest
import torch
from torch.testing import assert_close

from tests import runs
from torchtrace.agents.parts.distributions import Categorical, Gaussian


def test_the_policies_match_torchs_distributions():
    outputs, action = torch.rand(5, 4) + 0.1, torch.randn(5, 2)
    ours = Gaussian(outputs)
    theirs = torch.distributions.Normal(*outputs.chunk(2, -1))
    assert_close(ours.log_probability(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))

    ours = Categorical(outputs, torch.tensor([True, True, True, False]))
    theirs, action = torch.distributions.Categorical(logits=outputs[:, :3]), torch.randint(3, (5,))
    assert_close(ours.log_probability(action), theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())


@pytest.mark.parametrize("options", ["", "num_envs=4 steps=1200", "optimizer=normalized trace=dutch"])
def test_a_continuous_action_finds_its_target_within_its_own_bounds(options, tmp_path):
    task = "algo=actor_critic env=tests.tasks:Aim-v0 steps=600 net.hidden=[16] evaluation.times=1"
    assert runs.train(f"{task} {options}", tmp_path)[1]["eval_return"] > -0.5
