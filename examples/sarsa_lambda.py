"""Sarsa(λ): the loop of q_learning_adam.py with a new optimizer, target and loss."""

import gymnasium as gym
import torch
from torch import nn

from torchtrace import NormalizedTDLambda


def act(q: torch.Tensor) -> int:
    return int(q.argmax() if torch.rand(()) > 0.1 else torch.randint(len(q), ()))


def main(steps: int = 10_000) -> float:
    """Returns the mean length of the last 10 episodes."""
    env = gym.make("CartPole-v1")
    net = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = NormalizedTDLambda(net.parameters(), gamma=0.99, lam=0.8)
    obs, action, ends = torch.tensor(env.reset(seed=0)[0]), 0, [0]
    for step in range(steps):
        raw, reward, terminated, truncated, _ = env.step(action)
        next_obs, done = torch.tensor(raw), terminated or truncated
        next_q = net(next_obs).detach()
        next_action = act(next_q)
        target = reward + 0.99 * next_q[next_action] * (not terminated)
        loss = optimizer.td_loss(net(obs)[action], target, done=done)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        obs, action = next_obs, next_action
        if done:
            obs = torch.tensor(env.reset()[0])
            action = act(net(obs))
            ends.append(step)
    return torch.tensor(ends[-11:]).diff().float().mean().item()


if __name__ == "__main__":
    print(f"recent episode length: {main():.0f}")
