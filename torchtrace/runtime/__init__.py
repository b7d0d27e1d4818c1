"""How a step is carried out: eagerly, from a tape, or as Inductor's machine code."""

from torchtrace.runtime.backend import CompileError, Mode
from torchtrace.runtime.compiled_step import CompiledStep
from torchtrace.runtime.machine import Machine, Metrics
from torchtrace.runtime.shelf import Shelf

__all__ = ["CompileError", "CompiledStep", "Machine", "Metrics", "Mode", "Shelf"]
