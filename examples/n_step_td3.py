"""TD3 on Pendulum, with n-step targets from ``batch.n_step()``."""

import copy

import gymnasium as gym
import torch
from torch import nn

from torchtrace import NStepReplayBuffer


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def twin_values(critics: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    return torch.cat([critic(torch.cat([obs, action], -1)) for critic in critics], -1)


def main(steps: int = 15_000, seed: int = 0) -> float:
    """Returns the mean return of the last 10 episodes."""
    torch.manual_seed(seed)
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1"), buffer_length=10)
    actor, critics = nn.Sequential(mlp(3), nn.Tanh()), nn.ModuleList([mlp(4), mlp(4)])
    nets = nn.ModuleList([actor, critics])
    slow_actor, slow_critics = slow_nets = copy.deepcopy(nets).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(actor.parameters(), 1e-3, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), 3e-3, fused=True)
    buffer = NStepReplayBuffer(capacity=100_000, n=3, gamma=0.98, seed=seed)

    obs, _ = env.reset(seed=seed)
    for step in range(steps):
        noise = torch.randn(1) * (1.0 if step < 500 else 0.1)
        action = (actor(torch.tensor(obs)).detach() + noise).clamp(-1, 1).numpy()
        next_obs, reward, terminated, truncated, _ = env.step(2 * action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step < 500:
            continue

        batch = buffer.sample(64, last_only=True)
        rewards, discount, last_obs = batch.n_step()
        smoothed = (slow_actor(last_obs) + (0.1 * torch.randn(64, 1)).clamp(-0.25, 0.25)).clamp(-1, 1)
        target = rewards + discount * twin_values(slow_critics, last_obs, smoothed).amin(-1)
        critic_optimizer.zero_grad()
        (twin_values(critics, batch.obs, batch.action) - target[:, None]).square().mean().backward()
        critic_optimizer.step()
        if step % 2 == 0:
            actor_optimizer.zero_grad()
            (-critics[0](torch.cat([batch.obs, actor(batch.obs)], -1)).mean()).backward()
            actor_optimizer.step()
            for slow, quick in zip(slow_nets.parameters(), nets.parameters(), strict=True):
                slow.lerp_(quick.detach(), 0.02)
    return sum(env.return_queue) / len(env.return_queue)


if __name__ == "__main__":
    print(f"recent return: {main():.0f}")
