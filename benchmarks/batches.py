"""The buffer with many environments, and with logged data, beside Stable-Baselines3 and cpprb."""

import time
from collections.abc import Callable
from statistics import median

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer as SB3Buffer

from benchmarks.timing import microseconds, row, table
from torchtrace import NStepReplayBuffer

ENVS, CAPACITY, BATCH, ACTIONS = 64, 12_800, 256, 6
OBSERVATIONS = {"17 floats": np.ones(17, np.float32), "84×84 bytes": np.ones((84, 84), np.uint8)}


def steps(obs: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    rows = np.repeat(obs[None], count, 0)
    return rows, np.zeros((count, ACTIONS), np.float32), np.ones(count), rows.copy(), np.zeros(count, bool)


def ours(example: np.ndarray) -> Callable[[], object]:
    buffer, (*step, ended) = NStepReplayBuffer(CAPACITY, n=4, num_envs=ENVS), steps(example, ENVS)
    return lambda: (buffer.add(*step, ended, ended), buffer.sample(BATCH, last_only=True).n_step())


def sb3(example: np.ndarray) -> Callable[[], object]:
    spaces = gym.spaces.Box(0, 1, example.shape, example.dtype.type), gym.spaces.Box(-1, 1, (ACTIONS,))
    buffer = SB3Buffer(CAPACITY, *spaces, "cpu", n_envs=ENVS, n_steps=4)
    obs, action, reward, next_obs, ended = steps(example, ENVS)
    return lambda: (buffer.add(obs, next_obs, action, reward, ended, [{}] * ENVS), buffer.sample(BATCH))


def cpp(example: np.ndarray) -> Callable[[], object]:
    """It has one queue, so its windows run across environments. Keeping them apart would cost it more."""
    frame = {"shape": example.shape, "dtype": example.dtype}
    fields = {"obs": frame, "act": {"shape": ACTIONS}, "rew": {}, "next_obs": frame, "done": {}}
    nstep = {"size": 4, "gamma": 0.99, "rew": "rew", "next": "next_obs"}
    step = dict(zip(fields, steps(example, ENVS), strict=True))
    buffer = cpprb.ReplayBuffer(CAPACITY, fields, Nstep=nstep)
    return lambda: (buffer.add(**step), list(map(torch.from_numpy, buffer.sample(BATCH).values())))


def seconds_to_extend(example: np.ndarray, count: int) -> float:
    *columns, ended = steps(example, count)
    ended[99::100] = True
    started = time.perf_counter()
    NStepReplayBuffer(count, n=4).extend(*columns, ended, ended)
    return time.perf_counter() - started


def batches() -> None:
    table(["Observation", "Ours, µs", "SB3, µs", "cpprb, µs", "Speed-up", "`extend`"])
    for name, example in OBSERVATIONS.items():
        calls = [build(example) for build in (ours, sb3, cpp)]
        for call in calls * (CAPACITY // ENVS):
            call()
        mine, *theirs = microseconds(*calls)
        count = 1_000_000 if example.ndim == 1 else 100_000
        seconds = median(seconds_to_extend(example, count) for _ in range(3))
        times = [f"{each:,.0f}" for each in (mine, *theirs)]
        row([name, *times, f"{min(theirs) / mine:.1f}×", f"{count:,} steps in {seconds:.2f} s"])
