"""Agents: each is handed its parts, and turns time steps into actions while it learns."""

from torchtrace.agents.base import Agent, Setup
from torchtrace.agents.control import Control
from torchtrace.agents.replay import Regression, Replay, ReplayAgent
from torchtrace.agents.schedule import Schedule
from torchtrace.agents.streaming import StreamingAgent

__all__ = ["Agent", "Control", "Regression", "Replay", "ReplayAgent", "Schedule", "Setup", "StreamingAgent"]
