"""Both agents on the compiled path. The tests of one agent share its build through the cache."""

import pytest
from torch.testing import assert_close

from tests import runs
from torchtrace.compile import cache

AGENTS = [
    pytest.param("algo=qsigma n=4 learning_starts=50", marks=pytest.mark.xdist_group("replay")),
    pytest.param("algo=sarsa_lambda trace=dutch", marks=pytest.mark.xdist_group("streaming")),
]
pytestmark = pytest.mark.parametrize("options", AGENTS)


def test_compiled_and_eager_steps_agree(options):
    compiled, eager = (runs.build(f"{options} steps=600 compile={mode}") for mode in ("true", "false"))
    assert runs.advance(compiled, 120) == runs.advance(eager, 120)
    assert compiled.agent.compiled
    assert not eager.agent.compiled
    assert_close(runs.weights(compiled), runs.weights(eager), rtol=1e-3, atol=1e-4)
    assert compiled.agent.metrics() == pytest.approx(eager.agent.metrics(), rel=1e-3)


def test_a_sweep_compiles_once(options, monkeypatch):
    first = runs.build(f"{options} compile=true")
    runs.advance(first, 60)
    monkeypatch.setattr(cache, "_build", lambda *_: pytest.fail("compiled again"))
    own = "sigma=0.9 rho_max=2 buffer_size=500" if "qsigma" in options else "optimizer.beta=0.9"
    second = runs.build(
        f"{options} {own} compile=true seed=1 lr=0.01 gamma=0.9 lam=0.5 epsilon.end=0.2 steps=99"
    )
    runs.advance(second, 60)
    assert second.agent.compiled


def test_the_defaults_solve_cartpole(options, tmp_path):
    _, summary = runs.train(options.replace("learning_starts=50", ""), tmp_path)
    assert summary["compiled"]
    assert summary["eval_return"] >= 475
