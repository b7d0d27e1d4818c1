"""Every wait ends, every failure leaves error.txt, and nothing finished is overwritten."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import runs
from tests.cli.test_experiments import ROOT, TINY, finished, script
from torchtrace import _arrays, _signals
from torchtrace._signals import Stopped
from torchtrace.cli import evaluate, report
from torchtrace.errors import UsageError
from torchtrace.training import evaluation

DOOMED = "algo=q_lambda env=tests.cues:Doomed-v0 +env_kwargs.file=pids steps=200"
ASYNC = "num_envs=2 vectorization=async"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_dead_worker_ends_the_run(cli):
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="process died"):
        cli(f"{DOOMED} +env_kwargs.fate=die {ASYNC} out=run")
    assert "exit code -9" in Path("run/error.txt").read_text()
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("signals", [[signal.SIGINT] * 2, [signal.SIGKILL]])
def test_no_hanging_worker_outlives_its_run(cli, signals):
    command = [sys.executable, ROOT / "train.py", *f"{DOOMED} +env_kwargs.fate=hang {ASYNC} out=run".split()]
    process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)})
    wait_until(Path("pids").exists)
    workers = psutil.Process(process.pid).children()
    for number in signals:
        process.send_signal(number)
        time.sleep(0.2)
    process.wait(20)
    wait_until(lambda: all(map(is_gone, workers)))
    assert len(workers) >= 2
    assert Path("run/error.txt").exists() == (signals[0] == signal.SIGINT)


def test_one_signal_ends_a_step_that_hangs(cli, monkeypatch):
    monkeypatch.setattr(_signals, "PATIENCE", 0.2)
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: (signal.raise_signal(signal.SIGTERM), sleep(20)))
    with pytest.raises(SystemExit, match="still going"):
        cli(f"{DOOMED} +env_kwargs.fate=hang out=run")
    assert "after SIGTERM" in Path("run/error.txt").read_text()


def test_workers_run_inside_joblibs_and_a_job_that_dies_stops_no_other(cli):
    sweep = f"-m {DOOMED} evaluation.episodes=1 hydra/launcher=cores hydra.launcher.n_jobs=2"
    result = script(f"{sweep} +env_kwargs.fate=die,none num_envs=1,2 vectorization=async out=sweep")
    assert "2 of 4 jobs failed" in result.stderr
    assert finished("sweep") == [f"env_kwargs.fate=none,num_envs={count},seed=0" for count in (1, 2)]
    assert [("died" in file.read_text()) for file in Path("sweep").glob("*fate=die*/error.txt")] == [
        True,
        True,
    ]


def test_a_finished_run_stays_whole_while_it_is_extended(cli, capsys, monkeypatch):
    sweep = (
        f"-m algo=q_lambda wrappers=[tests.tasks.Fragile] epsilon.fraction=0.8 log_every=10 {TINY} out=sweep"
    )
    run = Path("sweep/seed=0")
    cli(sweep)
    before = {name: (run / name).read_bytes() for name in ("checkpoint.pt", "summary.json", "config.yaml")}
    monkeypatch.setenv("STOP_WITH", "SIGINT")
    monkeypatch.setenv("STOP_AT", "90")
    with pytest.raises(SystemExit):
        cli(f"resume={run} steps=400")
    assert {name: (run / name).read_bytes() for name in before} == before
    for command, arguments in [(evaluate, str(run)), (report, "sweep")]:
        cli(arguments, command)
        assert f" {json.loads(before['summary.json'])['eval_return']:g}" in capsys.readouterr().out
    cli(sweep)

    cli(f"resume={run}")
    cli(sweep)
    assert json.loads((run / "summary.json").read_text())["steps"] == 400
    assert (run / "steps=60/checkpoint.pt").read_bytes() == before["checkpoint.pt"]
    steps, epsilons = zip(
        *[entry[1:] for entry in runs.curves(run) if entry[0] == "charts/epsilon"], strict=True
    )
    assert list(steps) == list(range(10, 401, 10))
    assert list(epsilons) == sorted(epsilons, reverse=True)


def test_a_signal_during_an_evaluation_saves_at_once_and_the_score_is_made_up(tmp_path, monkeypatch):
    options = "algo=q_lambda steps=40 evaluation.times=2 env=tests.cues:Long-v0 evaluation.max_steps=300"
    runs.train(options, tmp_path / "whole")
    decide, calls = evaluation.TrainedPolicy.decide, []

    def decide_until_signalled(*arguments):
        if len(calls) == 5:
            signal.raise_signal(signal.SIGUSR2)
        calls.append(None)
        return decide(*arguments)

    monkeypatch.setattr(evaluation.TrainedPolicy, "decide", decide_until_signalled)
    with pytest.raises(Stopped, match="saved at step 20"):
        runs.train(options, tmp_path / "stopped")
    assert len(calls) == 6
    runs.resume(tmp_path / "stopped")
    runs.assert_same_run(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_buffer_beyond_the_jobs_control_group_is_refused(membership, file, tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().rss + 10**9
    for path, text in [
        ("proc/self/cgroup", membership),
        (f"sys/fs/cgroup/{file}", limit),
        ("sys/fs/cgroup/memory.max", "max"),
    ]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(_arrays._free_memory, "__defaults__", (tmp_path,))
    with pytest.raises(MemoryError, match=r"needs 2\.\d GB of memory, but [01]\.\d GB is free"):
        runs.build("buffer_size=5e7")


@pytest.mark.parametrize(
    "save_again",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.replace(".0,", ",").rstrip(),
        lambda text: text + "\n\n",
    ],
)
def test_an_episodes_file_that_was_saved_again_keeps_its_rows(save_again, tmp_path):
    runs.train(f"algo=q_lambda {TINY} steps=200", tmp_path)
    file = tmp_path / "episodes.csv"
    text = file.read_text()
    file.write_bytes(save_again(text).encode())
    runs.resume(tmp_path, steps=300)
    assert file.read_text().startswith(text)
    file.write_text(text.replace(",", ";"))
    with pytest.raises(UsageError, match="its rows are not those of the checkpoint"):
        runs.resume(tmp_path, steps=400)
