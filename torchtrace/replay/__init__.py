"""Replay that computes multi-step targets when it is sampled."""

from torchtrace.replay.batch import Batch
from torchtrace.replay.buffer import NStepReplayBuffer

__all__ = ["Batch", "NStepReplayBuffer"]
