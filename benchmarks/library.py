"""λ-returns beside TorchRL, the buffer beside Stable-Baselines3 and cpprb, and start-up beside bare torch."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer as SB3Buffer
from torchrl.objectives.value import functional

from benchmarks.timing import microseconds, row, table
from benchmarks.training import TRAIN
from torchtrace import NStepReplayBuffer, returns

OBS = np.zeros(4, np.float32)


def lambda_returns() -> None:
    table(["λ-returns", "µs", "TorchRL's faster estimator, µs", "Speed-up"])
    for shape in ((64, 4), (64, 32), (256, 128), (256, 1024)):
        reward, value, ends = torch.randn(shape), torch.randn(shape), torch.rand(shape) < 0.02
        ours = partial(returns.lambda_return, reward, value, terminated=ends, gamma=0.99, lam=0.9)
        columns = [tensor[..., None] for tensor in (value, reward, ends)]
        peers = [
            partial(estimate, 0.99, 0.9, *columns)
            for estimate in (functional.td_lambda_return_estimate, functional.vec_td_lambda_return_estimate)
        ]
        torch.testing.assert_close(ours(), peers[0]()[..., 0], rtol=1e-3, atol=1e-3)
        mine, *theirs = microseconds(ours, *peers, rounds=5)
        row([f"`{list(shape)}`", f"{mine:,.0f}", f"{min(theirs):,.0f}", f"{min(theirs) / mine:.1f}×"])


def our_buffer(size: int, prioritized: bool) -> tuple[Callable[[], object], Callable[[], object]]:
    buffer = NStepReplayBuffer(size, n=4, priority_exponent=0.6 if prioritized else None)
    return partial(buffer.add, OBS, 0, 1.0, OBS, False, False), partial(buffer.sample, 64)


def sb3_buffer(size: int) -> tuple[Callable[[], object], Callable[[], object]]:
    buffer = SB3Buffer(size, gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2), "cpu", n_steps=4)
    step = (OBS[None], OBS[None], np.zeros(1), np.ones(1), np.zeros(1), [{}])
    return partial(buffer.add, *step), partial(buffer.sample, 64)


def cpprb_buffer(size: int, prioritized: bool) -> tuple[Callable[[], object], Callable[[], object]]:
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    fields = {"obs": {"shape": 4}, "act": {}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
    buffer = kind(size, fields, Nstep={"size": 4, "gamma": 0.99, "rew": "rew", "next": "next_obs"})

    def sample() -> list[torch.Tensor]:
        return [torch.from_numpy(array) for array in buffer.sample(64).values()]

    return partial(buffer.add, obs=OBS, act=0, rew=1.0, next_obs=OBS, done=0), sample


def buffers() -> None:
    table(["`add` + `sample(64)`, n = 4, µs", "Ours, 1e4 steps", "Ours, 1e6 steps", "cpprb, 1e4", "SB3, 1e4"])
    for prioritized in (False, True):
        builders = [(partial(our_buffer, prioritized=prioritized), size) for size in (10_000, 1_000_000)]
        builders.append((partial(cpprb_buffer, prioritized=prioritized), 10_000))
        calls = []
        for build, size in builders if prioritized else [*builders, (sb3_buffer, 10_000)]:
            add, sample = build(size)
            for _ in range(size):
                add()
            calls.append(lambda add=add, sample=sample: (add(), sample()))
        times = [f"{each:.0f}" for each in microseconds(*calls)]
        row(["prioritised", *times, "has none"] if prioritized else ["uniform", *times])


def start_up() -> None:
    def seconds(*command: object) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return time.perf_counter() - started

    def one_step() -> float:
        with tempfile.TemporaryDirectory() as folder:
            options = "algo=sarsa_lambda trace=dutch compile=true steps=1 evaluation.episodes=1"
            return seconds(TRAIN, *options.split(), f"out={folder}")

    one_step()
    bare = "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)])"
    ours, theirs = map(median, zip(*[(one_step(), seconds("-c", bare)) for _ in range(3)], strict=True))
    table(["A whole one-step run, warm cache", "`import torch` and an optimizer"])
    row([f"{ours:.1f} s", f"{theirs:.1f} s"])
