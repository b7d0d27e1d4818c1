"""Agents, each a step from state to state beside its own options. Yours may use all that is named here."""

from torchtrace.agents.actor_critic import ActorCritic
from torchtrace.agents.base import Agent, AgentOptions, Now, Update
from torchtrace.agents.forward_prediction import LambdaReturn, NStepTD
from torchtrace.agents.online import OnlineControl
from torchtrace.agents.parts.centering import Centering
from torchtrace.agents.parts.control import Control, Exploration
from torchtrace.agents.parts.descent import Descent, DescentOptions
from torchtrace.agents.parts.metrics import errors
from torchtrace.agents.parts.traces import TraceOptions, Traces, weighted
from torchtrace.agents.prediction import Prediction, PredictionOptions, TracePrediction
from torchtrace.agents.replay import ReplayControl
from torchtrace.agents.rollout import RolloutControl
from torchtrace.agents.streaming import StreamingControl
from torchtrace.nets.network import Network, Weights
from torchtrace.options import Count, Fraction, Positive, Schedule
from torchtrace.runtime import Metrics
from torchtrace.spaces import Task

__all__ = [
    "ActorCritic",
    "Agent",
    "AgentOptions",
    "Centering",
    "Control",
    "Count",
    "Descent",
    "DescentOptions",
    "Exploration",
    "Fraction",
    "LambdaReturn",
    "Metrics",
    "NStepTD",
    "Network",
    "Now",
    "OnlineControl",
    "Positive",
    "Prediction",
    "PredictionOptions",
    "ReplayControl",
    "RolloutControl",
    "Schedule",
    "StreamingControl",
    "Task",
    "TraceOptions",
    "TracePrediction",
    "Traces",
    "Update",
    "Weights",
    "errors",
    "weighted",
]
