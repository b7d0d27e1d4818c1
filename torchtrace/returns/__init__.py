"""Multi-step targets: pure functions, any batch shape, time along ``time_dim``, results without gradient."""

from torchtrace.returns.control import (
    Method,
    expected_sarsa,
    peng,
    q_sigma,
    retrace,
    sarsa,
    tree_backup,
    watkins,
)
from torchtrace.returns.off_policy import continuous_retrace, importance_weights, vtrace
from torchtrace.returns.prediction import compound_return, gae, lambda_return, n_step_return
from torchtrace.returns.recursion import Backup
from torchtrace.returns.trajectory import Trajectory

__all__ = [
    "Backup",
    "Method",
    "Trajectory",
    "compound_return",
    "continuous_retrace",
    "expected_sarsa",
    "gae",
    "importance_weights",
    "lambda_return",
    "n_step_return",
    "peng",
    "q_sigma",
    "retrace",
    "sarsa",
    "tree_backup",
    "vtrace",
    "watkins",
]
