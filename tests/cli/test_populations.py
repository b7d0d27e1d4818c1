"""Jobs that share a step give what they give alone."""

import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import runs
from torchtrace.cli import populations, train
from torchtrace.cli.reading import load_config
from torchtrace.runtime import Shelf, backend
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run

ROOT = Path(__file__).parents[2]
TAPED = "compile=false steps=1000 evaluation.times=1 evaluation.episodes=0 net.hidden=[8]"


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], backend.trace
    monkeypatch.setattr(train, "_SHELF", Shelf())
    monkeypatch.setattr(backend, "trace", lambda *args, **kwargs: made.append(1) or trace(*args, **kwargs))
    return made


@pytest.mark.parametrize(
    ("options", "swept", "programs"),
    [
        ("algo=q_lambda method=examples.gated.gated_q tensor_env=true", "method_kwargs.chi=0.1,0.9", 1),
        ("algo=dqn learning_starts=900 env=tests.tasks:Lottery-v0", "lr=0.1,0.01", 2),
        ("algo=dqn learning_starts=900", "optimizer.eps=1e-8,0.1", 4),
        ("algo=examples.gated.AdvantageLearning", "seed=0,1", 1),
    ],
)
def test_a_member_is_the_run_that_it_would_be_alone(options, swept, programs, cli, traces):
    cli(f"-m {options} {TAPED} {swept} out=sweep")
    assert len(traces) == programs
    key, last = swept.partition("=")[0], swept.rpartition(",")[2]
    cli(f"{options} {TAPED} {key}={last} out=alone")
    runs.assert_same_run(next(Path("sweep").glob(f"{key}={last}*")), Path("alone"))


@pytest.mark.parametrize(("kind", "programs"), [("tensor", 1), ("number", 2), ("array", 2)])
def test_a_networks_own_constants_stay_its_own(kind, programs, traces):
    options, shelf = "algo=q_lambda compile=false net=tests.parts.Drawn", Shelf()
    options += f" net.gain={kind}"
    made = [Run(load_config(*options.split(), f"seed={seed}"), None, shelf) for seed in (0, 1)]
    for run in made:
        runs.advance(run, 20)
    assert len(traces) == programs
    alone = runs.build(f"{options} seed=1 steps=50000")
    runs.advance(alone, 20)
    assert runs.weights(made[1]).equal(runs.weights(alone))


def test_one_that_diverges_stops_no_other(cli):
    with pytest.raises(SystemExit, match="1 of 3 jobs failed"):
        cli("-m algo=td_lambda optimizer=td_lambda lr=0.1,1e30,0.2 steps=1000 compile=false out=sweep")
    assert sorted(path.parent.name for path in Path("sweep").glob("*/summary.json")) == [
        "lr=0.1,seed=0",
        "lr=0.2,seed=0",
    ]


def test_the_shelf_keeps_no_runs_memory():
    shelf = Shelf()
    run = Run(load_config("algo=dqn", "compile=false"), None, shelf)
    runs.advance(run, 3)
    frames = weakref.ref(runs.state(run).ring.frames[0].untyped_storage())
    del run
    gc.collect()
    assert frames() is None


@pytest.mark.parametrize(
    ("options", "launcher", "has_twin", "sizes"),
    [
        ("", "basic", False, [32, 8]),
        ("population=30", "submitit", False, [30, 10]),
        ("population=1", "basic", True, [1] * 40),
        ("steps=1e7", "basic", True, [1] * 40),
        ("", "joblib", True, [5] * 8),
        ("", "submitit", True, [32, 8]),
        ("", "submitit", False, [1] * 40),
    ],
)
def test_populations_leave_no_worker_idle(options, launcher, has_twin, sizes):
    config = load_config(*options.split())
    members = [
        populations.Member(RunFolder(str(k)), config.changed(seed=k, lr=k + 1), has_twin) for k in range(40)
    ]
    assert (
        list(map(len, populations.populations(members, SimpleNamespace(_target_=launcher, n_jobs=2))))
        == sizes
    )


def test_the_console_shows_the_jobs_done_and_the_time_left(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(populations, "_SECONDS_BETWEEN_LINES", 0.01)
    caplog.set_level("INFO", "torchtrace")
    (tmp_path / "summary.json").touch()
    with populations.showing_progress([RunFolder(tmp_path), RunFolder(tmp_path / "later")]):
        while not caplog.messages:
            time.sleep(0.01)
    assert caplog.messages[0].startswith("1 of 2 jobs done, about 00:0")


@pytest.mark.xdist_group("streaming")
def test_a_compiled_sweep_that_is_killed_ends_as_an_unbroken_one(cli):
    options = "-m algo=sarsa_lambda trace=dutch lam=0.5,0.9 seed=0,1 checkpoint_every=7000"
    cli(f"{options} out=whole")
    command = [sys.executable, ROOT / "train.py", *options.split(), "out=killed"]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    while not Path("killed/lam=0.5,seed=1/checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not Path("killed/lam=0.9,seed=1/summary.json").exists()
    cli(f"{options} out=killed")
    cli("algo=sarsa_lambda trace=dutch lam=0.9 seed=1 out=alone")
    for job in Path("whole").glob("lam=*"):
        runs.assert_same_run(job, "killed" / Path(job.name))
    runs.assert_same_run(Path("whole/lam=0.9,seed=1"), Path("alone"))
