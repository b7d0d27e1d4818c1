"""Agents, each a step from state to state beside its own options. Yours may use all that is named here."""

from torchtrace.agents.actor_critic import ActorCritic
from torchtrace.agents.base import Agent, AgentOptions, Now, Update
from torchtrace.agents.forward_prediction import LambdaReturn, NStepTD
from torchtrace.agents.online import OnlineControl
from torchtrace.agents.parts.control import Control, Exploration
from torchtrace.agents.parts.descent import Descent, DescentOptions
from torchtrace.agents.parts.traces import TraceOptions, Traces
from torchtrace.agents.prediction import TracePrediction
from torchtrace.agents.replay import ReplayControl
from torchtrace.agents.streaming import StreamingControl
from torchtrace.options import Count, Fraction, Positive, Schedule

__all__ = [
    "ActorCritic",
    "Agent",
    "AgentOptions",
    "Control",
    "Count",
    "Descent",
    "DescentOptions",
    "Exploration",
    "Fraction",
    "LambdaReturn",
    "NStepTD",
    "Now",
    "OnlineControl",
    "Positive",
    "ReplayControl",
    "Schedule",
    "StreamingControl",
    "TraceOptions",
    "TracePrediction",
    "Traces",
    "Update",
]
