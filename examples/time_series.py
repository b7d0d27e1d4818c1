"""Predicts the discounted future of a noisy signal as it arrives. No environment is involved."""

import torch
from torch import nn

from torchtrace import NormalizedTDLambda, returns

GAMMA, HISTORY = 0.9, 16


def main(steps: int = 2000) -> float:
    """Returns the share of the variance that the predictions explained, late in the series."""
    time = torch.arange(steps + HISTORY)
    signal = torch.sin(time / 8) + 0.5 * torch.sin(time / 3) + 0.1 * torch.randn(len(time))
    windows, arrivals = signal.unfold(0, HISTORY, 1), signal[HISTORY:]
    model = nn.Linear(HISTORY, 1)
    optimizer = NormalizedTDLambda(model.parameters(), lr=0.05, gamma=GAMMA, lam=0.9, trace="dutch")

    predictions = torch.zeros(steps)
    for t in range(steps):
        value, next_value = model(windows[t : t + 2])
        optimizer.zero_grad()
        optimizer.td_loss(value, arrivals[t] + GAMMA * next_value, next_value=next_value).backward()
        optimizer.step()
        predictions[t] = value.item()

    nothing = torch.zeros(steps)
    actual = returns.n_step_return(arrivals, nothing, terminated=nothing, gamma=GAMMA)
    late = slice(steps // 2, -100)
    return 1 - ((predictions - actual)[late].square().mean() / actual[late].var()).item()


if __name__ == "__main__":
    print(f"variance explained: {main():.1%}")
