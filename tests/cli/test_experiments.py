"""Resuming, sweeping, evaluating and reporting, through the commands."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests import runs
from torchtrace.cli import evaluate, report
from torchtrace.report.statistics import estimate
from torchtrace.training.run import Run

ROOT = Path(__file__).parents[2]
TINY = "steps=60 evaluation.times=1 evaluation.episodes=2"


def script(arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run(
        [sys.executable, ROOT / "train.py", *arguments.split()],
        env=environment,
        capture_output=True,
        text=True,
    )


def finished(root):
    return sorted(file.parent.name for file in Path(root).rglob("summary.json"))


def test_sigkill_and_resume(cli):
    options = "algo=qsigma learning_starts=20 steps=150 checkpoint_every=40 log_every=10 "
    options += "wrappers=[tests.tasks.Fragile] evaluation.times=1"
    cli(f"{options} out=whole")
    assert script(f"{options} out=killed", STOP_AT="107", STOP_WITH="SIGKILL").returncode == -signal.SIGKILL
    cli("resume=killed")
    runs.assert_same_run(Path("whole"), Path("killed"))


def test_resume_takes_the_runs_own_config(cli):
    cli(f"algo=sarsa_lambda lam=0.3 {TINY} out=run")
    cli("resume=run steps=1e2 algo=sarsa_lambda")
    assert yaml.safe_load(Path("run/config.yaml").read_text()).items() >= {"lam": 0.3, "steps": 100}.items()
    for arguments, cause in [
        ("resume=run lam=0.5", "lam: the run was started with 0.3"),
        ("resume=run out=other", "out: a run resumes in its own folder"),
        ("resume=run epsilon={end:0.5}", "epsilon.end: the run was started with"),
        ("resume=nowhere", "no config.yaml"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            cli(arguments)


def test_a_restarted_sweep_runs_only_what_is_left(cli, monkeypatch):
    train, started = Run.train, []

    def stop_at_the_third(run):
        started.append(run.config.seed)
        if len(started) == 3:
            raise KeyboardInterrupt
        return train(run)

    monkeypatch.setattr(Run, "train", stop_at_the_third)
    with pytest.raises(SystemExit):
        cli(f"-m seed=range(4) {TINY}")
    cli(f"-m seed=range(4) {TINY}")
    assert started == [0, 1, 2, 2, 3]
    assert finished("runs") == [f"seed={seed}" for seed in range(4)]


def test_options_apply_where_they_mean_something_with_no_duplicate_jobs(cli):
    cli(f"-m algo=sarsa,qsigma,q_lambda sigma=0,1 trace=dutch {TINY} out=sweep")
    assert finished("sweep") == [
        f"algo={name},seed=0" for name in ("q_lambda", "qsigma,sigma=0", "qsigma,sigma=1", "sarsa")
    ]
    for arguments, cause in [
        ("-m algo=sarsa,qsigma trace=dutch", "trace: has no effect"),
        ("-m n=4,0", "n: should be"),
        ("-m seed=1,-1", "seed: should be"),
        (
            f"-m algo=sarsa,dqn {TINY} gamma=0.5 out=sweep",
            "gamma: sweep/algo=sarsa,seed=0 was started with 0.99",
        ),
    ]:
        with pytest.raises(SystemExit, match=cause):
            cli(arguments)
    assert [path.name for path in Path().iterdir()] == ["sweep"]


@pytest.mark.parametrize(
    ("options", "jobs"), [("algo=td_lambda,lambda_return form=truncated n=2,4", 3), ("log_every=10,20", 2)]
)
def test_a_sweep_runs_each_distinct_job(cli, options, jobs):
    cli(f"{options} -m {TINY}")
    assert len(finished("runs")) == jobs


def test_one_diverged_job_sinks_no_other_and_the_report_lists_it(cli, capsys):
    options = f"algo=sarsa_lambda optimizer=td_lambda net=linear {TINY} steps=200"
    with pytest.raises(SystemExit, match="2 of 6 jobs failed"):
        cli(f"-m lr=1e4,0.001,0.002 seed=0,1 {options} out=sweep")
    Path("sweep/lr=0.002,seed=1/summary.json").unlink()
    Path("sweep/stray").mkdir()
    Path("sweep/stray/config.yaml").write_text("[")
    cli("sweep", report)

    rows = list(csv.DictReader(Path("sweep/report/scores.csv").read_text().splitlines()))
    counts = [(row["lr"], row["finished"], row["failed"], row["unfinished"]) for row in rows]
    assert counts == [("0.001", "2", "0", "0"), ("0.002", "1", "0", "1"), ("10000.0", "0", "2", "0")]
    scores = [
        json.loads(file.read_text())["eval_return"] for file in Path("sweep").glob("lr=0.001*/summary.json")
    ]
    assert float(rows[0]["iqm"]) == pytest.approx(np.mean(scores))
    printed = capsys.readouterr().out
    assert printed.count("diverged") == 2
    assert "unreadable" in printed
    assert {file.name for file in Path("sweep/report").glob("*.png")} == {
        "best.png",
        "curves.png",
        "sensitivity_lr.png",
        "sensitivity_lr_training.png",
    }


def test_the_report_keeps_users_text_as_text(cli):
    for name, label in (("a", "=1+1"), ("b", "<b>|$x^$")):
        cli(f"{TINY} out={name}")
        config = Path(name, "config.yaml")
        config.write_text(yaml.safe_dump({**yaml.safe_load(config.read_text()), "algo": label}))
    cli(".", report)
    assert "\n'=1+1," in Path("report/scores.csv").read_text()
    assert r"\<b\>\|\$x^\$" in Path("report/report.md").read_text()


def test_the_interval_of_the_interquartile_mean():
    assert estimate([-900, 0, 1, 2, 3, 6, 7, 900]).middle == 3
    intervals = [estimate(sample) for sample in np.random.default_rng(0).normal(size=(150, 20))]
    assert np.mean([low < 0 < high for _, low, high in intervals]) == pytest.approx(0.95, abs=0.05)


@pytest.mark.parametrize("launcher", ["cores hydra.launcher.n_jobs=2", "submitit_local"])
def test_launchers(cli, launcher):
    result = script(f"-m seed=0,1 {TINY} out=sweep hydra/launcher={launcher}")
    assert result.returncode == 0, result.stderr
    cli(f"seed=1 {TINY} out=alone")
    runs.assert_same_run(Path("alone"), Path("sweep/seed=1"))


def test_evaluate_repeats_the_runs_score_and_records_a_video(cli, capsys):
    cli(f"{TINY} out=run")
    cli("run --video", evaluate)
    score = json.loads(Path("run/summary.json").read_text())["eval_return"]
    assert f"eval_return {score:g}\nVideo" in capsys.readouterr().out
    assert Path("run/episode.mp4").read_bytes()[4:8] == b"ftyp"


def test_a_users_own_config_file_saved_on_windows(cli):
    def run_with(*lines):
        text = "\r\n".join(["defaults:", "  - config", "  - _self_", *lines, ""])
        Path("mine.yaml").write_bytes(text.encode("utf-8-sig"))
        cli("--config-dir . --config-name mine")

    run_with("steps: 6e1", "n: inf", "out: run")
    assert yaml.safe_load(Path("run/config.yaml").read_text()).items() >= {"steps": 60, "n": None}.items()
    for line, cause in [
        ("trace: dutch", "trace: has no effect"),
        ("algo: q_lamda", "algo: there is no 'q_lamda'"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            run_with(line)
