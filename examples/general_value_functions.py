"""Predicts one sensor over three horizons at once: each prediction is a stream with its own γ."""

import math

import torch
from torch import nn

from torchtrace import TDLambda

PERIOD = 20
GAMMAS = torch.tensor([0.0, 0.7, 0.9])


def reading(t: int) -> float:
    return math.sin(2 * math.pi * t / PERIOD)


def features(t: int) -> torch.Tensor:
    return torch.tensor([reading(t), reading(t - PERIOD // 4)])


def main(steps: int = 2000) -> float:
    """Returns the largest error against the true discounted sums."""
    net = nn.Linear(2, len(GAMMAS))
    optimizer = TDLambda(net.parameters(), 0.02, GAMMAS, lam=0.9, streams=len(GAMMAS), reduction="sum")
    for t in range(steps):
        target = reading(t + 1) + GAMMAS * net(features(t + 1)).detach()
        loss = optimizer.td_loss(net(features(t)), target, done=False)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    truths = [sum(GAMMAS**k * reading(t + 1 + k) for k in range(200)) for t in range(PERIOD)]
    return max((net(features(t)) - truth).abs().max().item() for t, truth in enumerate(truths))


if __name__ == "__main__":
    print(f"largest error: {main():.4f}")
