import pytest
import torch

from tests import runs
from torchtrace.errors import UsageError


def test_bfloat16_rounds_the_products_and_keeps_the_weights_wide():
    options = "algo=dqn net.hidden=[128,128] learning_starts=5 optimizer=sgd"
    wide, narrow = (runs.build(f"{options} precision={name}") for name in ("float32", "bfloat16"))
    assert runs.advance(wide, 12) == runs.advance(narrow, 12)
    assert not torch.equal(runs.weights(wide), runs.weights(narrow))
    torch.testing.assert_close(runs.weights(wide), runs.weights(narrow), rtol=0, atol=2e-3)


def test_it_is_refused_where_no_layer_is_large():
    with pytest.raises(UsageError, match="precision: has no effect"):
        runs.build("precision=bfloat16")
