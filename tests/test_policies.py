import pytest
import torch

from torchtrace import EpsilonGreedy, Greedy, Softmax
from torchtrace.policies import sample

Q, MASK = torch.tensor([1.0, 9, 3, 3]), torch.tensor([1, 0, 1, 1])


@pytest.mark.parametrize(
    ("policy", "mask", "expected"),
    [
        (Greedy(), None, [0, 1, 0, 0]),
        (Greedy(), MASK, [0, 0, 0.5, 0.5]),
        (EpsilonGreedy(0.2), None, [0.05, 0.85, 0.05, 0.05]),
        (EpsilonGreedy(0.3), MASK, [0.1, 0, 0.45, 0.45]),
        (Softmax(2 / torch.tensor(2.0).log()), MASK, [0.2, 0, 0.4, 0.4]),
    ],
)
def test_probabilities(policy, mask, expected):
    assert policy(Q, mask).tolist() == pytest.approx(expected)


def test_samples_follow_the_probabilities_and_never_take_an_impossible_action():
    noise = torch.empty(40_000, 3).exponential_()
    noise[:10, 1] = 0
    counts = sample(torch.tensor([0.2, 0, 0.8]), noise).bincount()
    assert counts[1] == 0
    assert counts[0] / 40_000 == pytest.approx(0.2, abs=0.01)
