"""A frozen encoder under a linear head. The head is linear, so Dutch traces give true online Sarsa(λ)."""

import gymnasium as gym
import torch
from torch import nn

from torchtrace import EpsilonGreedy, NormalizedTDLambda


def main(steps: int = 8000) -> float:
    """Returns the mean return of the last 10 episodes."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), buffer_length=10)
    # Random features stand in for a pretrained encoder. Frozen weights get no trace, and take no memory.
    encoder = nn.Sequential(nn.Linear(4, 256), nn.ReLU()).requires_grad_(False)
    encoder[0].weight *= torch.tensor([1.0, 1, 10, 2])
    net, policy = nn.Sequential(encoder, nn.Linear(256, 2)), EpsilonGreedy(0.05)
    optimizer = NormalizedTDLambda(net.parameters(), gamma=0.99, lam=0.9, trace="dutch")

    obs, action = env.reset(seed=0)[0], 0
    for _ in range(steps):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        next_q = net(torch.tensor(next_obs)).detach()
        next_action = int(policy(next_q).multinomial(1))
        value, next_value = net(torch.tensor(obs))[action], next_q[next_action]
        optimizer.zero_grad()
        value.backward()
        td_error = reward + 0.99 * next_value * (not terminated) - value
        optimizer.step(td_error=td_error, done=terminated or truncated, value=value, next_value=next_value)
        obs, action = (env.reset()[0], 0) if terminated or truncated else (next_obs, next_action)
    return sum(env.return_queue) / len(env.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
