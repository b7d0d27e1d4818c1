"""``optimizer.step`` in a user's own loop, beside the same rule as a loop over the tensors."""

from functools import partial

import torch

from benchmarks.plain_rules import Plain
from benchmarks.timing import microseconds, row, table
from torchtrace import Intentional, NormalizedTDLambda, ObGD, StreamX, TDLambda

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
            for _ in range(round(3e8 / width**2) if width > 200 else 0):
                calls[0]()  # by now a large model's update has compiled itself
            ours, theirs = microseconds(*calls, rounds=7 if width < 2000 else 3)
            cells.append(f"{ours:,.0f} ({theirs / ours:.1f}×)")
        row([f"`{name}`", *cells])
