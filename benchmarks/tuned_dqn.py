"""Stable-Baselines3's DQN with RL Baselines3 Zoo's settings: python -m benchmarks.tuned_dqn ENV [SEEDS]

It is scored as our runs are, by 20 greedy episodes, halfway through its own budget and at the end.
"""

import sys
from statistics import median

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from torchtrace.report.statistics import estimate

BUDGETS = {"CartPole-v1": 50_000, "MountainCar-v0": 120_000}
SETTINGS = {
    "CartPole-v1": dict(
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
    ),
    "MountainCar-v0": dict(
        learning_rate=4e-3,
        batch_size=128,
        buffer_size=10_000,
        gamma=0.98,
        target_update_interval=600,
        train_freq=16,
        gradient_steps=8,
        exploration_fraction=0.2,
        exploration_final_eps=0.07,
    ),
}


class Scores(BaseCallback):
    def __init__(self, env_id: str, seed: int) -> None:
        super().__init__()
        self.env, self.every, self.scores = Monitor(gym.make(env_id)), BUDGETS[env_id] // 2, []
        self.env.reset(seed=1000 + seed)

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            self.scores.append(float(evaluate_policy(self.model, self.env, 20)[0]))
        return True


def train(env_id: str, seed: int) -> list[float]:
    shared = dict(learning_starts=1000, policy_kwargs={"net_arch": [256, 256]}, device="cpu")
    scores = Scores(env_id, seed)
    DQN("MlpPolicy", env_id, seed=seed, **shared, **SETTINGS[env_id]).learn(BUDGETS[env_id], scores)
    return scores.scores


def main(env_id: str, seeds: str = "5") -> None:
    torch.set_num_threads(1)
    halfway, final = zip(*[train(env_id, seed) for seed in range(int(seeds))], strict=True)
    for name, scores in (("halfway", halfway), ("at the end", final)):
        _, low, high = estimate(scores)
        print(f"{name}: median {median(scores):.0f} ({low:.0f} to {high:.0f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
