"""Optimizers that keep an eligibility trace for each parameter."""

from torchtrace.optim.adapter.optimizer import TraceOptimizer
from torchtrace.optim.intentional import Intentional
from torchtrace.optim.normalized import NormalizedTDLambda
from torchtrace.optim.obgd import ObGD
from torchtrace.optim.stream_x import StreamX
from torchtrace.optim.streams import per_stream_grads
from torchtrace.optim.td_lambda import TDLambda

__all__ = [
    "Intentional",
    "NormalizedTDLambda",
    "ObGD",
    "StreamX",
    "TDLambda",
    "TraceOptimizer",
    "per_stream_grads",
]
