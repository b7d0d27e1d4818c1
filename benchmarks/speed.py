"""Times training beside its peers, in turn and on one core: python -m benchmarks.speed"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from stable_baselines3 import DQN

from benchmarks import plain_streaming

TRAIN = Path(__file__).parents[1] / "train.py"
STREAMING = "algo=sarsa_lambda trace=dutch"
REPLAY = "algo=qsigma n=4 batch_size=64 update_every=1 learning_starts=100 net.layer_norm=false"
WIDTH = " net.hidden=[{0},{0}]"


def train(options: str) -> tuple[float, float]:
    """Steps per second of a whole train.py run with logging on, and the seconds it spent on all else."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, TRAIN, *options.split(), f"out={folder}"], check=True, capture_output=True
        )
        seconds = time.perf_counter() - started
        summary = json.loads(Path(folder, "summary.json").read_text())
    return summary["steps_per_second"], seconds - summary["steps"] / summary["steps_per_second"]


def sb3_dqn(steps: int, width: int) -> float:
    settings = {
        "n_steps": 4,
        "batch_size": 64,
        "train_freq": 1,
        "learning_starts": 100,
        "buffer_size": 100_000,
    }
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [width] * 2}, device="cpu", **settings)
    started = time.perf_counter()
    model.learn(steps)
    return steps / (time.perf_counter() - started)


ROWS: dict[str, tuple[str, str, Callable[[int], float]]] = {
    **{
        f"streaming {w}-{w}": (
            STREAMING + WIDTH.format(w),
            "plain PyTorch",
            partial(plain_streaming.sarsa_lambda, width=w),
        )
        for w in (64, 256)
    },
    **{
        f"replay {w}-{w}": (REPLAY + WIDTH.format(w), "Stable-Baselines3", partial(sb3_dqn, width=w))
        for w in (64, 256)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Work | Peer | Peer, steps/s | Compiled | Eager | Start-up, evaluation and saving |")
    print("|---|---|---|---|---|---|")
    for name, (options, peer_name, peer) in ROWS.items():
        if arguments.only not in name:
            continue
        train(f"{options} compile=true steps=200")  # fills the cache
        rounds = [
            (
                peer(3000),
                *train(f"{options} compile=true steps=20000"),
                train(f"{options} compile=false steps=3000")[0],
            )
            for _ in range(arguments.repeats)
        ]
        theirs, compiled, rest, eager = map(median, zip(*rounds, strict=True))
        ours = " | ".join(f"{speed:,.0f} ({speed / theirs:.1f}×)" for speed in (compiled, eager))
        print(f"| {name} | {peer_name} | {theirs:,.0f} | {ours} | {rest:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
