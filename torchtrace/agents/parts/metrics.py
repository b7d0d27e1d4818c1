"""What the agents log about their errors and their backups. ``docs/metrics.md`` explains each tag."""

import torch
from torch import Tensor

from torchtrace._checks import Scalar
from torchtrace.returns import Trajectory
from torchtrace.runtime import Metrics


def errors(td_error: Tensor, value: Tensor, counted: Tensor | None = None) -> Metrics:
    values = {
        "losses/td_loss": 0.5 * td_error.square(),
        "losses/td_error": td_error.abs(),
        "losses/q_values": value,
    }
    return {tag: value if counted is None else (value, counted) for tag, value in values.items()}


def backups(
    length: Tensor | tuple[Tensor, Tensor], path: Trajectory, carry: Scalar, last_only: bool = False
) -> Metrics:
    continues, steps = ~path.ended, slice(-1 if last_only else None, None)
    ratio = path.ratio[..., steps]
    return {
        "traces/backup_length": length,
        "traces/cut_share": ((torch.ones_like(path.reward) - carry).clamp(min=0), continues),
        "traces/importance_ratio": (ratio, continues[..., steps]),
        "traces/importance_ratio_square": (ratio.square(), continues[..., steps]),
    }
