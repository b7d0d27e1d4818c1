"""Every kind of run, to show that no feature falls off the fast path, and what surrounds a run."""

import importlib.util
import shutil
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit

from benchmarks.timing import row, table
from torchtrace.cli.reading import load_config
from torchtrace.report import write_report
from torchtrace.training import checkpoint
from torchtrace.training.evaluation import Judge
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run

EARLY = "learning_starts=200"
RUNS = {
    **{
        f"algo={algo}": 10_000
        for algo in ("sarsa", "expected_sarsa", "tree_backup", "retrace", "peng", "dqn")
    },
    **{f"algo=qsigma n={n}": steps for n, steps in ((1, 10_000), (4, 10_000), (16, 10_000), (256, 2000))},
    "algo=qsigma n=inf": 2000,
    "algo=qsigma prioritized=true double_q=true": 10_000,
    "algo=qsigma online=true": 5000,
    "algo=qsigma num_envs=64": 20_000,
    "algo=qsigma env=Taxi-v4": 5000,
    "algo=qsigma env=examples.own_task:Fetch-v0": 10_000,
    f"algo=qsigma preset=minatar {EARLY}": 4000,
    f"algo=qsigma preset=atari {EARLY} buffer_size=1000": 1000,
    **{f"algo={algo}_lambda": 20_000 for algo in ("sarsa", "q", "tree_backup", "qsigma")},
    **{f"algo=q_lambda optimizer={name}": 20_000 for name in ("td_lambda", "obgd", "intentional")},
    **{f"algo=q_lambda num_envs={count}": 40_000 for count in (4, 16, 64)},
    "algo=q_lambda env=Taxi-v4": 20_000,
    "algo=q_lambda env=examples.own_task:Fetch-v0": 20_000,
    "algo=q_lambda preset=minatar": 10_000,
    "algo=q_lambda preset=minatar num_envs=16": 5000,
    "algo=q_lambda preset=atari": 1000,
    "algo=sarsa_lambda optimizer=td_lambda trace=replacing net=tiles env=MountainCar-v0": 20_000,
    "algo=q_lambda method=examples.gated.gated_q": 20_000,
    "algo=q_lambda optimizer=examples.gated.BoundedTD": 20_000,
    "algo=examples.gated.AdvantageLearning": 20_000,
    "algo=actor_critic": 20_000,
    "algo=qrc_lambda": 20_000,
    "algo=tdrc_lambda": 20_000,
    "algo=pqn": 50_000,
    "algo=td_lambda": 20_000,
    "algo=nstep_td": 10_000,
    "algo=lambda_return": 10_000,
    "algo=lambda_return form=online": 1000,
}


def train(options: str, out: Path) -> tuple[Run, dict[str, float]]:
    run = Run(load_config(*options.split(), f"out={out}"))
    return run, run.train()


def speed(options: str) -> str:
    brief = "evaluation.times=1 evaluation.episodes=1 evaluation.max_steps=10"
    with tempfile.TemporaryDirectory() as folder:
        summary = train(f"{options} {brief}", Path(folder))[1]
    return f"{summary['steps_per_second']:,.0f}"


def main() -> None:
    table(["Options", "Compiled, steps/s", "`compile=false`"])
    for options, steps in RUNS.items():
        if "atari" not in options or importlib.util.find_spec("ale_py"):
            modes = (
                f"compile=true steps={steps}",
                f"compile=false steps={max(steps // 4, min(steps, 2000))}",
            )
            row([f"`{options}`", *(speed(f"{options} {mode}") for mode in modes)])


def around_a_run() -> None:
    table(["Seconds after", "Evaluation", "Checkpoint", "Report on 100 such runs"])
    for options in ("algo=qsigma steps=50000", "algo=qsigma preset=minatar steps=100000"):
        with tempfile.TemporaryDirectory() as name:
            first = RunFolder(Path(name, "0"))
            run = train(options, first.path)[0]
            for seed in range(1, 100):
                copy = shutil.copytree(
                    first.path, Path(name, str(seed)), ignore=shutil.ignore_patterns("*.pt")
                )
                RunFolder(copy).save_config(run.config.changed(seed=seed, n=1 + seed % 10))
            calls = (
                lambda run=run: Judge(None, side_by_side=True).score(run.policy()),
                partial(checkpoint.save, first.path, run.learner.state_dict(), None),
                partial(write_report, Path(name), Path(name, "report")),
            )
            row([f"`{options}`", *(f"{timeit(call, number=1):.2f}" for call in calls)])
