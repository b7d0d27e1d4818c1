"""Sarsa(λ) with an RTU, and Q(σ) replay with a GRU, as ordinary eager PyTorch loops: peers."""

import random
import time

import gymnasium as gym
import torch
from torch import Tensor, nn

from benchmarks.plain_rules import Plain
from benchmarks.plain_streaming import GAMMA, normed

UNITS, SEQUENCE, BURN_IN, BATCH, N, UPDATE_EVERY = 32, 8, 4, 16, 4, 4


def head(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), *normed(64), nn.Linear(64, 64), *normed(64), nn.Linear(64, 2))


def cartpole() -> gym.Env:
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), GAMMA)


def explore(q: Tensor) -> int:
    return random.randrange(2) if random.random() < 0.2 else int(q.argmax())


def streaming(steps: int) -> float:
    """The cell's sensitivities are carried by hand, in complex tensors."""
    env, top = cartpole(), head(4 + 2 * UNITS)
    nu, omega, real, imaginary = -torch.rand(UNITS), -torch.rand(UNITS), *torch.randn(2, UNITS, 4).unbind()
    optimizer = Plain([nu, omega, real, imaginary, *top.parameters()], "normalized")

    def advance(x: Tensor, memory: tuple) -> tuple:
        (h, by_nu, by_omega, by_weight), rate, angle = memory, nu.exp(), omega.exp()
        r = (-rate).exp()
        a, k, u = torch.polar(r, angle), (1 - r**2).sqrt(), torch.complex(real @ x, imaginary @ x)
        by_nu, by_omega = a * (by_nu - rate * h) + rate * r**2 / k * u, a * (by_omega + 1j * angle * h)
        return a * h + k * u, by_nu, by_omega, a[:, None] * by_weight + k[:, None] * x

    def values(x: Tensor, h: Tensor) -> Tensor:
        return top(torch.cat([x, h.real, h.imag]))

    started, done = time.perf_counter(), True
    for _ in range(steps):
        if done:
            x = torch.from_numpy(env.reset()[0])
            memory = advance(x, (0, 0, 0, 0))
            action = explore(values(x, memory[0]).detach())
        obs, reward, terminated, truncated, _ = env.step(action)
        next_x, done = torch.from_numpy(obs), terminated or truncated
        with torch.no_grad():
            next_memory = advance(next_x, memory)
            next_q = values(next_x, next_memory[0])
        h, next_action = memory[0].requires_grad_(), explore(next_q)
        value, next_value = values(x, h)[action], float(next_q[next_action])
        optimizer.zero_grad()
        value.backward()
        c = h.grad.conj()
        nu.grad, omega.grad, by_weight = (c * memory[1]).real, (c * memory[2]).real, c[:, None] * memory[3]
        real.grad, imaginary.grad = by_weight.real, -by_weight.imag
        td_error = reward + GAMMA * next_value * (not terminated) - value.item()
        optimizer.step(td_error, value.item(), next_value, done)
        x, memory, action = next_x, next_memory, next_action
    return steps / (time.perf_counter() - started)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.top = nn.GRU(4, UNITS, batch_first=True), head(4 + UNITS)

    def forward(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        outputs, memory = self.cell(obs, memory)
        return self.top(torch.cat([obs, outputs], -1)), memory


def replay(steps: int) -> float:
    """A sequence may run on into the next episode, which is cheaper than ending it."""
    env, online, target = cartpole(), Recurrent(), Recurrent()
    optimizer = torch.optim.Adam(online.parameters(), 1e-3)
    obs, memories = torch.zeros(steps, 4), torch.zeros(steps, UNITS)
    actions, rewards, goes_on, mus = torch.zeros(steps, dtype=torch.int64), *torch.ones(3, steps)

    def fit(size: int) -> None:
        rows = torch.randint(size - BURN_IN - SEQUENCE, (BATCH, 1)) + torch.arange(BURN_IN + SEQUENCE + 1)
        before, stored, rows = obs[rows[:, :BURN_IN]], memories[None, rows[:, 0]], rows[:, BURN_IN:]
        with torch.no_grad():
            q = target(obs[rows], target.cell(before, stored)[1])[0]
            pi, taken = 0.1 + 0.8 * nn.functional.one_hot(q.argmax(-1), 2), actions[rows, None]
            p = pi.gather(2, taken)[..., 0]
            value = q.gather(2, taken)[..., 0]
            discount = GAMMA * goes_on[rows]
            goal = first = rewards[rows[:, :-1]] + discount[:, :-1] * (pi * q).sum(-1)[:, 1:]
            carry = discount[:, :-2] * (0.5 * (p / mus[rows]).clamp(max=2) + 0.5 * p)[:, 1:-1]
            for _ in range(N - 1):
                goal = first + nn.functional.pad(carry * (goal[:, 1:] - value[:, 1:-1]), (0, 1))
            memory = online.cell(before, stored)[1]
        errors = goal - online(obs[rows[:, :-1]], memory)[0].gather(2, taken[:, :-1])[..., 0]
        optimizer.zero_grad()
        (0.5 * errors.square().mean()).backward()
        nn.utils.clip_grad_norm_(online.parameters(), 10)
        optimizer.step()

    started, done = time.perf_counter(), True
    for step in range(steps):
        if done:
            x, memory = env.reset()[0], torch.zeros(1, 1, UNITS)
        obs[step], memories[step] = torch.from_numpy(x), memory[0, 0]
        with torch.no_grad():
            q, memory = online(obs[None, None, step], memory)
        action = explore(q)
        x, reward, terminated, truncated, _ = env.step(action)
        actions[step], rewards[step], goes_on[step] = action, reward, not (done := terminated or truncated)
        mus[step] = 0.9 if action == q.argmax() else 0.1
        if step > 100 and step % UPDATE_EVERY == 0:
            fit(step)
        if step % 25 == 0:
            target.load_state_dict(online.state_dict())
    return steps / (time.perf_counter() - started)
