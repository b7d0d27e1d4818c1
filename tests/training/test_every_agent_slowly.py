"""Each kind of agent, compiled, and as a real process that is killed. Too slow for every commit."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests import runs
from tests.training.test_resume import AGENTS

ROOT = Path(__file__).parents[2]
# Windows of unlimited length are not compiled.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("options", [a for a in AGENTS if "n=inf" not in a])]


def test_compiled_equals_eager(options):
    results = []
    for mode in ("true", "eager"):
        run = runs.build(f"{options} compile={mode}")
        runs.advance(run, 40)
        run.envs.close()
        results.append(runs.weights(run))
    assert_close(*results, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "mode", ["compile=eager steps=500", "compile=false steps=1500", "compile=true steps=6000"]
)
def test_a_kill_at_a_random_moment_changes_nothing(options, mode, tmp_path):
    options += f" {mode} evaluation.times=10 evaluation.episodes=1 log_every=25"
    runs.train(options, tmp_path / "whole")
    killed = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, "train.py", *options.split(), f"out={killed}"], cwd=ROOT)
    while not (killed / "checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.002)
    time.sleep(random.Random(options).uniform(0, 0.1))
    process.kill()
    process.wait()
    assert not (killed / "summary.json").exists()
    runs.resume(killed)
    runs.assert_same_run(tmp_path / "whole", killed)
