"""Sarsa(λ) in your own loop, with acting, the target and the update compiled into one call."""

import gymnasium as gym
import torch
from torch import Tensor, nn

from torchtrace import CompiledStep, NormalizedTDLambda


def main(steps: int = 20_000) -> float:
    """Returns the mean length of the last 10 episodes."""
    env = gym.make("CartPole-v1")
    net = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 2))
    params = list(net.parameters())
    optimizer = NormalizedTDLambda(params, gamma=0.99, lam=0.8)

    @CompiledStep
    def learn_and_act(obs: Tensor, action: Tensor, next_obs: Tensor, numbers: Tensor) -> Tensor:
        reward, terminated, done, explore, coin = numbers
        next_q = net(next_obs).detach()
        next_action = torch.where(explore < 0.1, coin < 0.5, next_q.argmax())[None]
        value = net(obs).gather(0, action)
        td_error = reward + 0.99 * next_q.gather(0, next_action) * (1 - terminated) - value
        grads = dict(zip(params, torch.autograd.grad(value, params), strict=True))
        optimizer.step(td_error=td_error, done=done, grads=grads)
        return next_action

    obs, action, ends = torch.tensor(env.reset(seed=0)[0]), torch.tensor([0]), [0]
    for step, draws in enumerate(torch.rand(steps, 2).tolist()):
        raw, reward, terminated, truncated, _ = env.step(int(action))
        next_obs, done = torch.from_numpy(raw), terminated or truncated
        action = learn_and_act(obs, action, next_obs, torch.tensor([reward, terminated, done, *draws]))
        obs = next_obs
        if done:
            obs = torch.tensor(env.reset()[0])
            action = net(obs).argmax()[None]
            ends.append(step)
    optimizer.check_finite()
    return torch.tensor(ends[-11:]).diff().float().mean().item()


if __name__ == "__main__":
    print(f"recent episode length: {main():.0f}")
