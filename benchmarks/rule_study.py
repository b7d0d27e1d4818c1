"""Compares the step rules at equal tuning effort: python -m benchmarks.rule_study [FOLDER]

Each rule gets five step sizes over a 100-fold range. Its best on some seeds is then run on others.
Run it again to go on from where it stopped.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import row, table
from torchtrace.report.groups import collect
from torchtrace.report.statistics import estimate

TRAIN = Path(__file__).parents[1] / "train.py"
# The returns that count as 0 and as 1.
TASKS = {"CartPole-v1": (22, 500), "Acrobot-v1": (-500, -80), "benchmarks.tasks:Beacon-v0": (0, 1)}
RULES = {
    "optimizer=normalized": ("lr", [0.02, 0.06, 0.2, 0.6, 2]),
    "optimizer=normalized trace=dutch": ("lr", [0.02, 0.06, 0.2, 0.6, 2]),
    "optimizer=td_lambda": ("lr", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
    "optimizer=td_lambda trace=dutch": ("lr", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
    "optimizer=streamx": ("lr", [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
    # ObGD's bound nearly always binds, and then its step goes as 1/κ whatever lr is.
    "optimizer=obgd": ("optimizer.kappa", [6, 2, 0.6, 0.2, 0.06]),
    "optimizer=intentional": ("lr", [0.025, 0.08, 0.25, 0.8, 2.5]),
}
TUNING_SEEDS, TEST_SEEDS = range(100, 103), range(10)


def sweep(folder: Path, rule: str, values: list[float], seeds: range) -> dict[float, np.ndarray]:
    """For each step size, the mean training returns as ``[seeds, tasks]``. A run that diverges scores 0."""
    key = RULES[rule][0]
    options = [f"env={','.join(TASKS)}", f"{key}={','.join(map(str, values))}", *rule.split()]
    options += [f"seed=range({seeds.start},{seeds.stop})", "evaluation.times=1", "evaluation.episodes=1"]
    command = [sys.executable, TRAIN, "-m", "algo=sarsa_lambda", *options, f"out='{folder}'"]
    subprocess.run(command, capture_output=True, check=False)
    scores = {value: np.zeros((len(seeds), len(TASKS))) for value in values}
    for group in collect(folder)[0]:
        task, (low, high) = list(TASKS).index(group.options["env"]), TASKS[group.options["env"]]
        for seed, mean in zip(group.runs, group.training_returns, strict=True):
            scores[group.options[key]][seeds.index(seed), task] = (mean - low) / (high - low)
    return scores


def main(out: str = "runs/rules") -> None:
    table(["Rule", "Five step sizes, small to large", "Best", "CartPole", "Acrobot", "Beacon", "Mean"])
    for rule, (key, values) in RULES.items():
        folder = Path(out, rule.replace(" ", "-"))
        tuning = {v: s.mean() for v, s in sweep(folder / "tuning", rule, values, TUNING_SEEDS).items()}
        best = max(values, key=tuning.__getitem__)
        scores = sweep(folder / "test", rule, [best], TEST_SEEDS)[best]
        tasks = [f"{middle:.2f}" for middle in estimate(scores).middle]
        mean = "{:.2f} ({:.2f} to {:.2f})".format(*estimate(scores.mean(1)))
        row([f"`{rule}`", " ".join(f"{s:.2f}" for s in tuning.values()), f"`{key}={best}`", *tasks, mean])


if __name__ == "__main__":
    main(*sys.argv[1:])
