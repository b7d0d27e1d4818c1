"""Optimizers that keep an eligibility trace for each parameter."""

from torchtrace.optim.base import TraceOptimizer
from torchtrace.optim.normalized import NormalizedTDLambda
from torchtrace.optim.td_lambda import TDLambda

__all__ = ["NormalizedTDLambda", "TDLambda", "TraceOptimizer"]
