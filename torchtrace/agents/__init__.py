"""Agents: each is handed its parts, and turns time steps into actions while it learns."""

from torchtrace.agents.actor_critic import ActorCriticAgent
from torchtrace.agents.base import Agent, Setup
from torchtrace.agents.control import Control
from torchtrace.agents.forward_prediction import ForwardPrediction, ForwardView
from torchtrace.agents.prediction import TracePrediction
from torchtrace.agents.replay import Regression, Replay, ReplayAgent
from torchtrace.agents.schedule import Schedule
from torchtrace.agents.streaming import StreamingAgent

__all__ = [
    "ActorCriticAgent",
    "Agent",
    "Control",
    "ForwardPrediction",
    "ForwardView",
    "Regression",
    "Replay",
    "ReplayAgent",
    "Schedule",
    "Setup",
    "StreamingAgent",
    "TracePrediction",
]
