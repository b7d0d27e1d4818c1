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


@pytest.mark.slow
def test_a_compiled_image_network_learns_as_the_eager_one_does():
    task = "env=tests.tasks:Lottery-v0 +env_kwargs.space=minatar net.pixel_norm=true precision=bfloat16"
    agent = "algo=pqn num_envs=4 rollout=4 batch_size=8 epochs=1 horizon_growth=2 optimizer=sgd lr=0.01"
    compiled, eager = (
        runs.build(f"{task} {agent} epsilon.end=1 compile={mode}") for mode in ("true", "eager")
    )
    start = runs.weights(eager).clone()
    assert runs.advance(compiled, 80) == runs.advance(eager, 80)
    error, moved = runs.weights(compiled) - runs.weights(eager), runs.weights(eager) - start
    assert error.norm() < 0.1 * moved.norm()
