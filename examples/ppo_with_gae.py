"""PPO whose rollouts are ``[T, B]``, with advantages from ``returns.gae(..., time_dim=0)``."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

from torchtrace import returns

ENVS, HORIZON = 8, 32


def main(steps: int = 20_000) -> float:
    """Returns the mean return of the last 10 episodes."""
    envs = gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=10)
    actor, critic = (nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, size)) for size in (2, 1))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=5e-3)

    now, resets = torch.tensor(envs.reset(seed=0)[0]), torch.zeros(ENVS, dtype=torch.bool)
    for _ in range(steps // (ENVS * HORIZON)):
        rows = []
        for _ in range(HORIZON):
            action = Categorical(logits=actor(now)).sample()
            after, reward, terminated, truncated = map(torch.tensor, envs.step(action.numpy())[:4])
            # The step after an episode's end only resets the environment.
            rows.append((now, action, reward.float(), after, terminated, truncated, ~resets))
            now, resets = after, terminated | truncated
        obs, action, reward, next_obs, terminated, truncated, real = map(torch.stack, zip(*rows, strict=True))

        with torch.no_grad():
            old_log_pi = Categorical(logits=actor(obs)).log_prob(action)
            value, next_value = critic(obs)[..., 0], critic(next_obs)[..., 0]
        flags = dict(terminated=terminated, truncated=truncated)
        advantage = returns.gae(reward, value, next_value, **flags, gamma=0.98, lam=0.9, time_dim=0)
        scaled = (advantage - advantage[real].mean()) / advantage[real].std()
        for _ in range(8):
            ratio = (Categorical(logits=actor(obs)).log_prob(action) - old_log_pi).exp()
            gain = torch.minimum(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled)
            optimizer.zero_grad()
            ((critic(obs)[..., 0] - value - advantage).square() - gain)[real].mean().backward()
            optimizer.step()
    return sum(envs.return_queue) / len(envs.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
