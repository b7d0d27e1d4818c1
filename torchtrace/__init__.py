"""Multi-step credit assignment for PyTorch: eligibility-trace optimizers and n-step replay."""

from torchtrace import returns
from torchtrace.compile import CompiledStep
from torchtrace.optim import NormalizedTDLambda, TDLambda, TraceOptimizer
from torchtrace.policies import EpsilonGreedy, Greedy, Softmax
from torchtrace.replay import NStepReplayBuffer

__all__ = [
    "CompiledStep",
    "EpsilonGreedy",
    "Greedy",
    "NStepReplayBuffer",
    "NormalizedTDLambda",
    "Softmax",
    "TDLambda",
    "TraceOptimizer",
    "returns",
]
