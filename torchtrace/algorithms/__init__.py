"""Traces that are sound off-policy. They use only what ``docs/extending.md`` offers to anyone."""

from torchtrace.algorithms.emphatic import EmphaticTD
from torchtrace.algorithms.qrc import QRC
from torchtrace.algorithms.tdrc import TDRC

__all__ = ["QRC", "TDRC", "EmphaticTD"]
