"""PQN on MinAtar Breakout as an ordinary eager float32 PyTorch loop: a peer."""

import time

import numpy as np
import torch
from minatar.gym import BaseEnv
from torch import nn

from benchmarks.plain_streaming import GAMMA, normed

ENVS, ROLLOUT, EPOCHS, BATCH, LAM = 32, 32, 4, 128, 0.65


def steps_per_second(steps: int) -> float:
    envs = [BaseEnv("breakout", use_minimal_action_set=True) for _ in range(ENVS)]
    body = [nn.Conv2d(4, 16, 3), *normed(16, 8, 8), nn.Flatten(), nn.Linear(1024, 128), *normed(128)]
    network = nn.Sequential(*body, nn.Linear(128, 3))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)

    def as_input(images: list) -> torch.Tensor:
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()

    started, obs = time.perf_counter(), as_input([env.reset(seed=i)[0] for i, env in enumerate(envs)])
    for _ in range(steps // (ENVS * ROLLOUT)):
        seen, targets = [], []
        with torch.no_grad():
            for _ in range(ROLLOUT):
                best, action = network(obs).max(1)
                action = torch.where(torch.rand(ENVS) < 0.1, torch.randint(3, (ENVS,)), action)
                results = [env.step(each) for env, each in zip(envs, action.tolist(), strict=True)]
                reward, done = torch.tensor([result[1:3] for result in results], dtype=torch.float32).T
                seen.append((obs, action, best, reward, done))
                obs = as_input(
                    [env.reset()[0] if r[2] else r[0] for env, r in zip(envs, results, strict=True)]
                )
            target = next_best = network(obs).amax(1)
            for _, _, best, reward, done in reversed(seen):
                target, next_best = reward + GAMMA * (1 - done) * next_best.lerp(target, LAM), best
                targets.insert(0, target)
        inputs, actions, goals = map(torch.cat, ([s[0] for s in seen], [s[1] for s in seen], targets))
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(goals)).split(BATCH):
                errors = goals[rows] - network(inputs[rows]).gather(1, actions[rows, None])[:, 0]
                optimizer.zero_grad()
                (0.5 * errors.square().mean()).backward()
                nn.utils.clip_grad_norm_(network.parameters(), 10)
                optimizer.step()
    return steps / (time.perf_counter() - started)
