"""A researcher's own package: a target, a step rule and an agent. docs/extending.md walks through it."""

from .agent import AdvantageLearning
from .rule import BoundedTD
from .target import gated_q

__all__ = ["AdvantageLearning", "BoundedTD", "gated_q"]
