"""Whole sweeps through the command line, beside JAX and beside the first release."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, median

from benchmarks import jax_dqn, jax_streaming
from benchmarks.timing import row, table

ROOT, RELEASE = Path(__file__).parents[1], "ef4b226"
STREAM_X = "algo=q_lambda optimizer=streamx steps=200000"
WALK = "algo=td_lambda lam=0,0.4,0.8,0.9,1 lr=0.05,0.1,0.2"
MINATAR = (
    "algo=qsigma preset=minatar steps=20000 learning_starts=200 normalize.rewards=false "
    "evaluation.times=1 evaluation.episodes=1"
)
# The preset's, and the release's preset's.
MINATAR_SETTINGS = (
    "num_envs=32 batch_size=128 update_every=24 n=3",
    "num_envs=1 batch_size=32 update_every=4 n=4",
)


def sweep(options: str, seeds: int, root: Path = ROOT, *, reports: bool = False) -> tuple[float, float]:
    """Steps a second while training, with logging; and the seconds that the whole command takes."""
    with tempfile.TemporaryDirectory() as out:
        commands = [["train.py", "-m", *options.split(), f"seed=range({seeds})", f"out={out}"]]
        commands += [["-c", "from torchtrace.cli.report import main; main()", out]] * reports
        started = time.perf_counter()
        for command in commands:
            subprocess.run([sys.executable, *command], cwd=root, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        summaries = [json.loads(file.read_text()) for file in Path(out).rglob("summary.json")]
    return harmonic_mean(summary["steps_per_second"] for summary in summaries), seconds


def beside_jax(rounds: int = 3) -> None:
    rows: list[tuple[str, int, Callable[..., float]]] = [
        (
            f"{STREAM_X} net.hidden=[{width},{width}]",
            200_000,
            partial(jax_streaming.steps_per_second, 50_000, "CartPole-v1", width),
        )
        for width in (128, 64)
    ]
    rows.append(("algo=dqn n=4", 50_000, partial(jax_dqn.steps_per_second, 20_000)))
    table(["Options", "Seeds", "JAX, steps/s", "Ours, while training", "Ours, the whole command"])
    for options, steps, peer in rows:
        sweep(options, 1)
        for seeds in (1, 16 if "dqn" in options else 32):
            times = [(peer(seeds), *sweep(options, seeds)) for _ in range(rounds)]
            theirs, training, seconds = map(median, zip(*times, strict=True))
            ours = (f"{speed:,.0f} ({speed / theirs:.2f}×)" for speed in (training, seeds * steps / seconds))
            row([f"`{options}`", str(seeds), f"{theirs:,.0f}", *ours])


@contextmanager
def _release() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x"], cwd=name, input=archive.stdout, check=True)
        yield Path(name)


def replay_on_minatar(rounds: int = 3) -> None:
    table(["Settings", f"{RELEASE}, steps/s", "Ours", "Ours, in bfloat16"])
    with _release() as release:
        for settings in MINATAR_SETTINGS:
            options = f"{MINATAR} {settings}"
            alike = f"{options} net.pixel_norm=false"  # the release has no other network
            sides = ((options, 1, release), (alike, 1), (f"{alike} precision=bfloat16", 1))
            speeds = [[sweep(*side)[0] for side in sides] for _ in range(rounds)]
            theirs, *ours = map(median, zip(*speeds, strict=True))
            row(
                [f"`{settings}`", f"{theirs:,.0f}", *(f"{each:,.0f} ({each / theirs:.1f}×)" for each in ours)]
            )


def studies() -> None:
    with _release() as release:
        table(["Work", "Peer", "Peer's", "Ours", "Speed-up"])
        _compare_speeds("algo=qsigma n=4", RELEASE, partial(sweep, "algo=qsigma n=4", 1, release))
        _compare_speeds("algo=qsigma n=4 prioritized=true", "uniform", partial(sweep, "algo=qsigma n=4", 1))
        for options, seeds, few in (("algo=sarsa_lambda", 450, 16), (WALK, 30, 4)):
            sweep(options, 1, release), sweep(options, 1)
            # The release makes its jobs one by one, so two short sweeps give the time of a long one.
            one, some = (sweep(options, count, release, reports=True)[1] for count in (1, few))
            theirs = one + (some - one) * (seeds - 1) / (few - 1)
            _show(f"450 runs of `{options}`", RELEASE, theirs, sweep(options, seeds, reports=True)[1])
    options = "algo=sarsa_lambda tensor_env=false"
    sweep(options, 1)
    _show(
        f"32 runs of `{options}`",
        "`population=1`",
        sweep(f"{options} population=1", 32)[1],
        sweep(options, 32)[1],
    )


def _compare_speeds(options: str, name: str, peer: Callable[[], tuple[float, float]]) -> None:
    rounds = [(peer()[0], sweep(options, 1)[0]) for _ in range(3)]
    theirs, ours = map(median, zip(*rounds, strict=True))
    row([f"`{options}`", name, f"{theirs:,.0f} steps/s", f"{ours:,.0f} steps/s", f"{ours / theirs:.2f}×"])


def _show(work: str, peer: str, theirs: float, ours: float) -> None:
    row([work, peer, f"{theirs:,.0f} s", f"{ours:,.0f} s", f"{theirs / ours:.1f}×"])
