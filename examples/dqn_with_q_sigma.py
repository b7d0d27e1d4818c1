"""Q(σ) targets inside an ordinary DQN loop. Only the three marked statements know about them."""

import copy

import gymnasium as gym
import torch
from torch import nn

from torchtrace import EpsilonGreedy, NStepReplayBuffer, returns


def main(steps: int = 6000) -> float:
    """Returns the mean return of the last 10 episodes."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=10)
    net = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 2))
    target_net, policy = copy.deepcopy(net), EpsilonGreedy(0.15)
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    buffer = NStepReplayBuffer(capacity=100_000, n=4, gamma=0.99, seed=0)  # 1

    obs, _ = env.reset(seed=0)
    for step in range(steps):
        mu = policy(net(torch.tensor(obs)).detach())
        action = int(mu.multinomial(1))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, mu=mu[action])  # 2
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step >= 200 and step % 2 == 0:
            batch = buffer.sample(64)
            target = batch.targets(returns.q_sigma, target_net, policy, sigma=0.5, rho_max=2.0)  # 3
            loss = nn.functional.mse_loss(net(batch.obs)[range(64), batch.action], target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % 50 == 0:
            target_net.load_state_dict(net.state_dict())
    return sum(env.return_queue) / len(env.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
