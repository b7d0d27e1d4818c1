"""Both agents on the compiled path. The tests of one agent share its build through the cache."""

import pytest
from torch.testing import assert_close

from tests import runs
from torchtrace.runtime import inductor

AGENTS = [
    pytest.param(
        "algo=qsigma n=4 learning_starts=50", marks=[pytest.mark.xdist_group("replay"), pytest.mark.slow]
    ),
    pytest.param("algo=sarsa_lambda trace=dutch", marks=pytest.mark.xdist_group("streaming")),
]
pytestmark = pytest.mark.parametrize("options", AGENTS)


def test_compiled_and_eager_steps_agree(options):
    compiled, eager = (
        runs.build(f"{options} steps=600 compile={mode} tensor_env=true") for mode in ("true", "eager")
    )
    assert runs.advance(compiled, 120) == runs.advance(eager, 120)
    assert [run.learner.machine.backend.compiled for run in (compiled, eager)] == [True, False]
    assert_close(runs.weights(compiled), runs.weights(eager), rtol=1e-3, atol=1e-4)
    assert compiled.learner.metrics() == pytest.approx(eager.learner.metrics(), rel=1e-3)


def test_a_sweep_compiles_once(options, monkeypatch):
    first = runs.build(f"{options} compile=true")
    runs.advance(first, 60)
    monkeypatch.setattr(inductor, "_build", lambda *_: pytest.fail("compiled again"))
    own = (
        "sigma=0.9 rho_max=3 update_every=3 target_every=7 target_tau=0.5"
        if "qsigma" in options
        else "optimizer.beta=0.9"
    )
    second = runs.build(
        f"{options} {own} compile=true seed=1 lr=0.01 gamma=0.9 lam=0.5 epsilon.end=0.2 steps=99"
    )
    runs.advance(second, 60)
    assert second.learner.machine.backend.compiled


def test_a_resumed_run_equals_an_unbroken_one(options, tmp_path):
    options += " compile=true steps=400 checkpoint_every=170 evaluation.times=1"
    runs.train(options, tmp_path / "whole")
    runs.crash_and_resume(options, tmp_path / "broken", at=300)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_the_defaults_solve_cartpole(options, tmp_path):
    # Rounding differs between CPUs, and so does which rare seed fails. One of two must succeed.
    options = options.replace("learning_starts=50", "") + " steps=50000"
    summaries = (runs.train(f"{options} seed={seed}", tmp_path / str(seed))[1] for seed in (0, 1))
    assert any(summary["compiled"] and summary["eval_return"] >= 475 for summary in summaries)
