import torch

from torchtrace.returns import Backup, Method, Trajectory


@Method
def gated_q(path: Trajectory, *, chi: float = 0.5) -> Backup:
    """An exploring action passes on a share χ of the later errors: 0 is Watkins's Q(λ), and 1 is Peng's."""
    return Backup(path.greedy_value, torch.where(path.took_greedy, 1.0, chi), path.greedy_value)
