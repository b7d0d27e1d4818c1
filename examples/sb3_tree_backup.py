"""Tree Backup inside Stable-Baselines3's DQN, which keeps its networks, exploration and logging."""

import numpy as np
import torch
from stable_baselines3 import DQN

from torchtrace import EpsilonGreedy, NStepReplayBuffer, returns


class TreeBackupDQN(DQN):
    def _setup_model(self):
        super()._setup_model()
        self.windows = NStepReplayBuffer(
            self.buffer_size, n=4, gamma=self.gamma, num_envs=self.n_envs, autoreset_mode="disabled", seed=0
        )

    def _store_transition(self, replay_buffer, buffer_action, new_obs, reward, dones, infos):
        final = [info.get("terminal_observation", obs) for info, obs in zip(infos, new_obs, strict=True)]
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        self.windows.add(
            self._last_obs, buffer_action, reward, np.stack(final), dones & ~truncated, truncated
        )
        self._last_obs = new_obs

    def train(self, gradient_steps, batch_size=64):
        for _ in range(gradient_steps):
            batch = self.windows.sample(batch_size).to(self.device)
            target = batch.targets(returns.tree_backup, self.q_net_target, EpsilonGreedy(0.05))
            values = self.q_net(batch.obs)[range(batch_size), batch.action]
            self.policy.optimizer.zero_grad()
            torch.nn.functional.mse_loss(values, target).backward()
            self.policy.optimizer.step()


def main(steps: int = 8000) -> float:
    """Returns the mean return of the last 10 episodes."""
    options = dict(learning_rate=3e-3, batch_size=64, train_freq=2, target_update_interval=50)
    model = TreeBackupDQN("MlpPolicy", "CartPole-v1", buffer_size=100_000, seed=0, **options).learn(steps)
    return float(np.mean([episode["r"] for episode in model.ep_info_buffer][-10:]))


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
