"""QR-DQN: ``batch.n_step()`` shifts and scales each quantile of the last state's return."""

import copy

import gymnasium as gym
import torch
from torch import nn

from torchtrace import NStepReplayBuffer

QUANTILES = 16


def quantile_loss(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    levels = (torch.arange(QUANTILES)[:, None] + 0.5) / QUANTILES
    errors = target[:, None, :] - predicted[:, :, None]
    huber = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return (torch.where(errors < 0, 1 - levels, levels) * huber).mean()


def main(steps: int = 6000) -> float:
    """Returns the mean return of the last 10 episodes."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=10)
    head = [nn.Linear(64, 2 * QUANTILES), nn.Unflatten(-1, (2, QUANTILES))]
    net = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.ReLU(), *head)
    target_net = copy.deepcopy(net).requires_grad_(False)
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    buffer = NStepReplayBuffer(capacity=100_000, n=5, gamma=0.99, seed=0)

    obs, _ = env.reset(seed=0)
    for step in range(steps):
        greedy = net(torch.tensor(obs)).mean(-1).argmax()
        action = int(greedy if torch.rand(()) > 0.15 else torch.randint(2, ()))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= 200 and step % 2 == 0:
            batch = buffer.sample(64, last_only=True)
            rewards, discount, last_obs = batch.n_step()
            later = target_net(last_obs)
            target = rewards[:, None] + discount[:, None] * later[range(64), later.mean(-1).argmax(-1)]
            optimizer.zero_grad()
            quantile_loss(net(batch.obs)[range(64), batch.action], target).backward()
            optimizer.step()
        if step % 50 == 0:
            target_net.load_state_dict(net.state_dict())
    return sum(env.return_queue) / len(env.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
