"""What the agents log about their errors and their backups. ``docs/metrics.md`` explains each tag."""

import torch
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace.returns import Trajectory

Entries = dict[str, tuple[Tensor, Tensor]]

ERRORS = ("losses/td_loss", "losses/td_error", "losses/q_values")
BACKUPS = (
    "traces/backup_length",
    "traces/cut_share",
    "traces/importance_ratio",
    "traces/importance_ratio_square",
)


def errors(td_error: Tensor, value: Tensor, counted: Tensor) -> Entries:
    values = (0.5 * td_error.square(), td_error.abs(), value)
    return {name: (value, counted) for name, value in zip(ERRORS, values, strict=True)}


def backups(length: Tensor, counted: Tensor, path: Trajectory, carry: Scalar) -> Entries:
    """``length`` is averaged where ``counted``; the rest over the steps that have a next action."""
    continues = ~path.ended
    cut = (torch.ones_like(path.reward) - carry).clamp(min=0)
    values = ((length, counted), (cut, continues), (path.ratio, continues), (path.ratio.square(), continues))
    return dict(zip(BACKUPS, values, strict=True))
