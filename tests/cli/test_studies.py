"""Reports across settings and environments, and searches, from small real runs."""

import json
from pathlib import Path

import pytest

from torchtrace.report import write_report
from torchtrace.report.statistics import probability_of_improvement

WALK = "algo=td_lambda optimizer=td_lambda gamma=1 steps=200 log_every=50 evaluation.times=2"


def test_a_prediction_study_shows_the_error_with_a_line_for_each_lambda(cli):
    cli(f"-m {WALK} lam=0,0.5 lr=0.001,0.2 seed=0,1 out=study")
    report = write_report("study")
    summaries = [json.loads(file.read_text()) for file in Path("study").rglob("summary.json")]
    assert sorted(row["score"] for row in report.runs) == sorted(each["rms_error"] for each in summaries)
    (axes,) = report.figures["sensitivity_lr"].axes
    assert [label.strip() for label in axes.get_legend_handles_labels()[1]] == ["λ = 0", "λ = 0.5"]
    assert report.figures["best"].axes[0].get_ylabel() == "RMS error"
    best = report.text.partition("# Best settings")[2]
    assert (best.count("| 0.2 "), best.count("| 0.001 ")) == (2, 0)
    assert {row["metric"] for row in write_report("study", metric="losses/td_error").scores} == {
        "losses/td_error"
    }


def test_methods_are_compared_across_environments(cli):
    cli("-m algo=q_lambda,sarsa_lambda env=Taxi-v4,FrozenLake-v1 steps=20 evaluation.episodes=1 out=study")
    report = write_report("study")
    assert "Across 2 environments" in report.text
    assert "aggregate" in report.figures


def test_the_probability_of_improvement_counts_ties_as_half():
    # Of the first task's four pairs it wins three and ties one, and it loses the second's.
    assert probability_of_improvement([[1, 2], [0]], [[0, 1], [5]]).middle == pytest.approx(3.5 / 4 / 2)


def test_optuna_survives_a_diverged_trial(cli):
    sweeper = "hydra/sweeper=optuna hydra.sweeper.direction=minimize hydra.sweeper.n_trials=6"
    cli(f"-m {WALK} {sweeper} hydra.sweeper.n_jobs=1 hydra.sweeper.sampler.seed=0 lr=0.1,1e30 out=search")
    assert {row["lr"]: row["failed"] for row in write_report("search").scores} == {0.1: 0, 1e30: 1}
