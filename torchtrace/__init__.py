"""Multi-step credit assignment for PyTorch: eligibility-trace optimizers and n-step replay."""

from typing import TYPE_CHECKING, Any

from torchtrace import returns
from torchtrace.nets.rtu import RTU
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
from torchtrace.runtime import CompiledStep

if TYPE_CHECKING:
    from torchtrace.cli.library import train

__all__ = [
    "RTU",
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
    "train",
]


def __getattr__(name: str) -> Any:
    """``train`` needs Gymnasium, Hydra and TensorBoard, so it is imported only when asked for."""
    if name != "train":
        raise AttributeError(f"module 'torchtrace' has no attribute {name!r}")
    from torchtrace.cli.library import train

    return train
