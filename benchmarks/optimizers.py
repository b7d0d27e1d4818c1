"""``optimizer.step`` in a user's own loop, beside the same rule as a loop over the tensors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.plain_rules import Plain
from benchmarks.timing import microseconds, row, table
from torchtrace import Intentional, NormalizedTDLambda, ObGD, StreamX, TDLambda, per_stream_grads

RULES = {
    "td_lambda": partial(TDLambda, lr=1e-4),
    "normalized": NormalizedTDLambda,
    "normalized_dutch": partial(NormalizedTDLambda, trace="dutch"),
    "streamx": StreamX,
    "obgd": ObGD,
    "intentional": Intentional,
}
WIDTHS = {"1k": 28, "17k": 128, "133k": 361, "1.7M": 1300, "17M": 4120}


def weights(width: int) -> list[torch.Tensor]:
    """Those of an MLP with two hidden layers, each with a gradient."""
    shapes = [(width, 4), (width,), (width, width), (width,), (2, width), (2,)]
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def main() -> None:
    table(["Rule: µs a step (speed-up)", *(f"{size} weights" for size in WIDTHS)])
    for name, build in RULES.items():
        cells = []
        for width in WIDTHS.values():
            optimizers = (build(weights(width)), Plain(weights(width), name))
            calls = [partial(each.step, td_error=0.1, value=0.0, next_value=0.0) for each in optimizers]
            calls[0]()  # builds the kernel
            ours, theirs = microseconds(*calls, rounds=7 if width < 2000 else 3)
            cells.append(f"{ours:,.0f} ({theirs / ours:.1f}×)")
        row([f"`{name}`", *cells])


def streams() -> None:
    """A whole step of a 128-128 MLP, gradients included, by the linear route and by ``td_loss``."""
    counts = (1, 4, 16, 64, 256)
    table(["ms a step", *(f"{count} stream{'s' * (count > 1)}" for count in counts)])
    times = [microseconds(*stream_steps(count), rounds=3) for count in counts]
    for name, column in zip(("`per_stream_grads`", "`td_loss`"), zip(*times, strict=True), strict=True):
        row([name, *(f"{each / 1000:.2f}" for each in column)])


def stream_steps(count: int) -> tuple[Callable[[], None], Callable[[], None]]:
    net = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer = TDLambda(net.parameters(), 1e-6, streams=count)
    obs = torch.randn(count, 4)
    ones = torch.ones(count)

    def linear() -> None:
        values, grads = per_stream_grads(net, lambda net, x: net(x), obs)
        optimizer.step(td_error=ones - values, grads=grads)

    def by_loss() -> None:
        optimizer.zero_grad()
        optimizer.td_loss(net(obs), ones).backward()
        optimizer.step()

    return linear, by_loss
