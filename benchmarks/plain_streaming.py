"""Streaming control as an ordinary eager PyTorch loop: a peer, which uses nothing from torchtrace."""

import random
import time

import gymnasium as gym
import torch
from torch import Tensor, nn

GAMMA, LAM = 0.99, 0.8


class NormalizedDutch:
    """The normalized rule with a Dutch trace, one tensor at a time and in place."""

    def __init__(self, params: list[Tensor], lr: float = 0.2) -> None:
        self.params, self.lr = params, lr
        self.traces = [torch.zeros_like(p) for p in params]
        self.squares = [torch.zeros_like(p) for p in params]
        self.steps, self.old_value = 0, 0.0

    @torch.no_grad()
    def step(self, td_error: float, value: float, next_value: float, done: bool) -> None:
        self.steps += 1
        correction, decay = 1 - 0.999**self.steps, GAMMA * LAM
        directions, sensitivity, overlap = [], 0.0, 0.0
        for param, trace, square in zip(self.params, self.traces, self.squares, strict=True):
            grad = param.grad
            square.mul_(0.999).addcmul_(grad, grad, value=0.001)
            directions.append(grad / (square / correction).sqrt_().add_(1e-8))
            sensitivity += torch.dot(grad.view(-1), directions[-1].view(-1)).item()
            overlap += torch.dot(grad.view(-1), trace.view(-1)).item()
        rate, drift = self.lr / sensitivity, value - self.old_value
        for param, trace, direction in zip(self.params, self.traces, directions, strict=True):
            trace.mul_(decay).add_(direction, alpha=(1 - decay * overlap) * rate)
            param.add_(trace, alpha=td_error + drift).add_(direction, alpha=-drift * rate)
            if done:
                trace.zero_()
        self.old_value = next_value


def sarsa_lambda(steps: int, width: int) -> float:
    """Steps per second of Sarsa(λ) on CartPole, with normalised observations and rewards."""
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), GAMMA)
    layers = []
    for inputs in (4, width):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width, elementwise_affine=False), nn.LeakyReLU()]
    network = nn.Sequential(*layers, nn.Linear(width, 2))
    optimizer = NormalizedDutch(list(network.parameters()))

    @torch.no_grad()
    def act(obs: Tensor, step: int) -> tuple[int, float]:
        q = network(obs).tolist()
        explore = random.random() < max(0.01, 1 - step / (0.2 * steps))
        action = random.randrange(2) if explore else q.index(max(q))
        return action, q[action]

    started = time.perf_counter()
    obs = torch.from_numpy(env.reset(seed=0)[0])
    action, _ = act(obs, 0)
    for step in range(steps):
        raw, reward, terminated, truncated, _ = env.step(action)
        next_obs = torch.from_numpy(raw)
        next_action, next_value = act(next_obs, step)
        value = network(obs)[action]
        network.zero_grad()
        value.backward()
        td_error = float(reward) + GAMMA * next_value * (not terminated) - value.item()
        optimizer.step(td_error, value.item(), next_value, terminated or truncated)
        obs, action = next_obs, next_action
        if terminated or truncated:
            obs = torch.from_numpy(env.reset()[0])
            action, _ = act(obs, step)
    return steps / (time.perf_counter() - started)
