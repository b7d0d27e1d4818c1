"""Whole ``train.py`` runs with logging on, beside their peers at equal network, batch and update rate."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from stable_baselines3 import DQN

from benchmarks import jax_pqn, jax_streaming, plain_memory, plain_pqn, plain_streaming
from benchmarks.timing import row, table

TRAIN = Path(__file__).parents[1] / "train.py"
STREAM_X = "algo=q_lambda optimizer=streamx"
REPLAY = "algo=qsigma n=4 batch_size=64 update_every=1 learning_starts=100 net.layer_norm=false"


def train(options: str) -> tuple[float, float]:
    """Steps per second, and the seconds spent on all else: starting, loading, evaluating and saving."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, TRAIN, *options.split(), "evaluation.times=1", f"out={folder}"]
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        summary = json.loads(Path(folder, "summary.json").read_text())
    return summary["steps_per_second"], seconds - summary["steps"] / summary["steps_per_second"]


def sb3_dqn(width: int) -> float:
    settings = {
        "n_steps": 4,
        "batch_size": 64,
        "train_freq": 1,
        "learning_starts": 100,
        "buffer_size": 100_000,
    }
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [width] * 2}, device="cpu", **settings)
    started = time.perf_counter()
    model.learn(2000)
    return 2000 / (time.perf_counter() - started)


plain = partial(plain_streaming.steps_per_second, 2000)
jitted = partial(jax_streaming.steps_per_second, 10_000)

ROWS: dict[str, tuple[str, dict[str, Callable[[], float]]]] = {
    "Sarsa(λ), Dutch, CartPole, 64-64": (
        "algo=sarsa_lambda trace=dutch steps=50000",
        {"plain PyTorch": partial(plain, "CartPole-v1", 64, "normalized_dutch", watkins=False)},
    ),
    "Q(λ), Stream-X, CartPole, 128-128": (
        f"{STREAM_X} net.hidden=[128,128] steps=50000",
        {"plain PyTorch": partial(plain, "CartPole-v1", 128, "streamx", watkins=True)},
    ),
    "Q(λ), Stream-X, MinAtar Breakout": (
        f"{STREAM_X} preset=minatar normalize.observations=true steps=20000",
        {
            "plain PyTorch": partial(plain, "MinAtar", 128, "streamx", watkins=True),
            "jitted JAX": partial(jitted, "Breakout-MinAtar", 128),
        },
    ),
    **{
        f"Q(σ) replay, CartPole, {width}-{width}": (
            f"{REPLAY} net.hidden=[{width},{width}] steps={steps}",
            {"Stable-Baselines3 DQN": partial(sb3_dqn, width)},
        )
        for width, steps in ((64, 20_000), (256, 3000))
    },
    "Sarsa(λ), RTU, CartPole": (
        "algo=sarsa_lambda net=rtu steps=50000",
        {"plain PyTorch": partial(plain_memory.streaming, 2000)},
    ),
    "Q(σ) replay, GRU, CartPole": (
        "algo=qsigma net=gru learning_starts=100 steps=20000",
        {"plain PyTorch": partial(plain_memory.replay, 2000)},
    ),
    **{
        f"PQN, MinAtar Breakout, ours in {precision}": (
            f"algo=pqn preset=minatar net.pixel_norm=false precision={precision} steps=100000",
            {
                "plain PyTorch": partial(plain_pqn.steps_per_second, 20_480),
                "jitted JAX": partial(jax_pqn.steps_per_second, 20_480),
            },
        )
        for precision in ("float32", "bfloat16")
    },
}


def compiling() -> None:
    table(["Options", "Seconds that an empty cache adds"])
    for options in ("algo=td_lambda", "algo=sarsa_lambda", "algo=qsigma", "algo=qsigma net=gru"):
        with (
            tempfile.TemporaryDirectory() as empty,
            patch.dict(os.environ, TORCHTRACE_CACHE=empty, TORCHINDUCTOR_CACHE_DIR=empty),
        ):
            cold, warm = (train(f"{options} steps=20000")[1] for _ in range(2))
        row([f"`{options}`", f"{cold - warm:.0f}"])


def main(repeats: int = 3) -> None:
    table(["Work", "Peer", "Peer, steps/s", "Compiled", "`compile=false`", "Start-up"])
    for name, (options, peers) in ROWS.items():
        rounds = [
            (
                *train(f"{options} compile=true"),
                train(f"{options} compile=false steps=5000")[0],
                *(peer() for peer in peers.values()),
            )
            for _ in range(repeats)
        ]
        compiled, rest, eager, *others = map(median, zip(*rounds, strict=True))
        for peer, theirs in zip(peers, others, strict=True):
            ours = [f"{speed:,.0f} ({speed / theirs:.1f}×)" for speed in (compiled, eager)]
            row([name, peer, f"{theirs:,.0f}", *ours, f"{rest:.1f} s"])
