import numpy as np
import pytest
import torch

from tests.optim.helpers import through_disk
from torchtrace import NStepReplayBuffer


def filled(capacity, steps, exponent=1.0):
    buffer = NStepReplayBuffer(capacity, seed=0, priority_exponent=exponent)
    add(buffer, steps)
    return buffer


def add(buffer, steps):
    for _ in range(steps):
        buffer.add(0, 0, 0.0, 0, False, False)


def shares(buffer):
    indices, counts = buffer.sample(40_000).indices.unique(return_counts=True)
    return pytest.approx(dict(zip(indices.tolist(), (counts / 40_000).tolist(), strict=True)), abs=0.01)


def test_huge_swings_leave_no_residue():
    buffer, rng = filled(8, 3), np.random.default_rng(0)
    for _ in range(200):
        buffer.update_priorities([0, 1, 2], rng.choice([1e8, 1e-8], 3))
    buffer.update_priorities([0, 1, 2], [1, 1, 2])
    assert shares(buffer) == {0: 0.25, 1: 0.25, 2: 0.5}
    add(buffer, 1)
    assert shares(buffer) == {0: 1 / 6, 1: 1 / 6, 2: 1 / 3, 3: 1 / 3}


def test_a_stale_update_leaves_the_new_steps_alone():
    buffer = filled(2, 2)
    batch = buffer.sample(1)
    add(buffer, 2)
    buffer.update_priorities(batch.indices, [100.0])
    assert shares(buffer) == {2: 0.5, 3: 0.5}


def test_a_deep_wrapped_tree_its_weights_and_its_saved_state():
    buffer, restored = filled(1500, 2000, exponent=0.5), filled(1500, 0, exponent=0.5)
    priorities = torch.zeros(1500)
    priorities[[0, 700, 1499]] = 1e8 * torch.tensor([1.0, -9, 36])
    buffer.update_priorities(torch.arange(500, 2000), priorities)
    assert shares(buffer) == {500: 0.1, 1200: 0.3, 1999: 0.6}
    restored.load_state_dict(through_disk(buffer.state_dict()))
    batch = buffer.sample(100, weight_exponent=0.5)
    weights = dict(zip(batch.indices.tolist(), batch.weights.tolist(), strict=True))
    assert weights == pytest.approx({500: 1, 1200: 3**-0.5, 1999: 6**-0.5})
    assert torch.equal(restored.sample(100).indices, batch.indices)


def test_bad_priorities_are_refused():
    with pytest.raises(ValueError, match="finite"):
        filled(4, 2).update_priorities([0], [np.nan])
    with pytest.raises(ValueError, match="priority_exponent"):
        filled(4, 2, exponent=None).update_priorities([0], [1.0])
