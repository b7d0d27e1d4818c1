"""Records a random policy with Minari, then evaluates another policy from that data with Tree Backup."""

import os
import tempfile
from unittest.mock import patch

import gymnasium as gym
import minari
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer

from torchtrace import NStepReplayBuffer, returns

GAMMA = 0.9
POLICY = torch.tensor([0.05, 0.45, 0.45, 0.05])  # mostly down and right, in every state


def make_env() -> gym.Env:
    return gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], is_slippery=False)


def record(steps: int) -> minari.MinariDataset:
    env, episodes = make_env(), []
    env.action_space.seed(0)
    while sum(map(len, episodes)) < steps:
        first, rows = env.reset()[0], []
        while not rows or not any(rows[-1][-2:]):
            action = env.action_space.sample()
            rows.append((action, *env.step(action)[:4]))
        actions, later, *outcomes = map(list, zip(*rows, strict=True))
        fields = dict(zip(("rewards", "terminations", "truncations"), outcomes, strict=True))
        episodes.append(EpisodeBuffer(observations=[first, *later], actions=actions, infos={}, **fields))
    return minari.create_dataset_from_buffers("lake/random-v0", episodes, env, algorithm_name="random")


def true_value() -> float:
    table, values = make_env().unwrapped.P, np.zeros(9)
    for _ in range(200):
        for state, actions in table.items():
            outcomes = [outcome for (outcome,) in actions.values()]
            values[state] = POLICY.numpy() @ [r + GAMMA * values[s] * (not end) for _, s, r, end in outcomes]
    return values[0]


def main(steps: int = 2000) -> float:
    """Returns the relative error of the first state's estimated value."""
    buffer = NStepReplayBuffer(capacity=2 * steps, n=4, gamma=GAMMA)
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, MINARI_DATASETS_PATH=folder):
        for episode in record(steps):
            obs, flags = episode.observations, (episode.terminations, episode.truncations)
            buffer.extend(obs[:-1], episode.actions, episode.rewards, obs[1:], *flags)

    batch, q = buffer.windows(range(len(buffer))), torch.zeros(9, 4)
    pairs = 4 * batch.obs + batch.action
    for _ in range(30):
        targets = batch.targets(returns.tree_backup, lambda obs: q[obs], POLICY.expand_as)
        q.view(-1).scatter_reduce_(0, pairs, targets, "mean", include_self=False)
    return abs(float(POLICY @ q[0]) / true_value() - 1)


if __name__ == "__main__":
    print(f"relative error: {main():.2%}")
