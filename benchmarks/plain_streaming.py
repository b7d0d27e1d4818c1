"""Streaming control as an ordinary eager PyTorch loop: a peer, which uses nothing from torchtrace."""

import random
import time

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.plain_rules import Plain

GAMMA = 0.99


def normed(*shape: int) -> list[nn.Module]:
    return [nn.LayerNorm(shape, elementwise_affine=False), nn.LeakyReLU()]


def make(task: str, width: int) -> tuple[gym.Env, nn.Module]:
    if task == "CartPole-v1":
        env = gym.make(task)
        body = [nn.Linear(4, width), *normed(width), nn.Linear(width, width)]
    else:
        from minatar.gym import BaseEnv

        env = gym.wrappers.DtypeObservation(BaseEnv("breakout", use_minimal_action_set=True), np.float32)
        env = gym.wrappers.TransformObservation(
            env, lambda image: image.transpose(2, 0, 1), gym.spaces.Box(0, 1, (4, 10, 10))
        )
        body = [nn.Conv2d(4, 16, 3), *normed(16, 8, 8), nn.Flatten(0), nn.Linear(1024, width)]
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env), GAMMA)
    return env, nn.Sequential(*body, *normed(width), nn.Linear(width, env.action_space.n))


def steps_per_second(steps: int, task: str, width: int, rule: str, *, watkins: bool) -> float:
    """Sarsa(λ) or Q(λ), with two forward passes and one backward pass a step."""
    env, network = make(task, width)
    optimizer = Plain(network.parameters(), rule)

    @torch.no_grad()
    def act(obs: Tensor, step: int) -> tuple[int, float, float]:
        q = network(obs).tolist()
        explore = random.random() < max(0.01, 1 - step / (0.2 * steps))
        action = random.randrange(len(q)) if explore else q.index(max(q))
        return action, q[action], max(q)

    started = time.perf_counter()
    obs = torch.from_numpy(env.reset(seed=0)[0])
    action = act(obs, 0)[0]
    for step in range(steps):
        raw, reward, terminated, truncated, _ = env.step(action)
        next_obs, done = torch.from_numpy(raw), terminated or truncated
        next_action, next_value, best = act(next_obs, step)
        value = network(obs)[action]
        optimizer.zero_grad()
        value.backward()
        td_error = float(reward) + GAMMA * (best if watkins else next_value) * (not terminated) - value.item()
        optimizer.step(td_error, value.item(), next_value, done or (watkins and next_value < best))
        obs, action = next_obs, next_action
        if done:
            obs = torch.from_numpy(env.reset()[0])
            action = act(obs, step)[0]
    return steps / (time.perf_counter() - started)
