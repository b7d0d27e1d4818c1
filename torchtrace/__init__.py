"""Multi-step credit assignment for PyTorch: eligibility-trace optimizers and n-step replay."""

from torchtrace import returns
from torchtrace.compile import CompiledStep
from torchtrace.optim import (
    Intentional,
    NormalizedTDLambda,
    ObGD,
    StreamX,
    TDLambda,
    TraceOptimizer,
    per_stream_grads,
)
from torchtrace.policies import EpsilonGreedy, Greedy, Softmax
from torchtrace.replay import NStepReplayBuffer

__all__ = [
    "CompiledStep",
    "EpsilonGreedy",
    "Greedy",
    "Intentional",
    "NStepReplayBuffer",
    "NormalizedTDLambda",
    "ObGD",
    "Softmax",
    "StreamX",
    "TDLambda",
    "TraceOptimizer",
    "per_stream_grads",
    "returns",
]
