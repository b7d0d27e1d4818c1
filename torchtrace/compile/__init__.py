"""Ways to run a step function without its Python: Inductor's machine code, and tapes."""

from torchtrace.compile.step import CompiledStep, CompileError, CompileMode, StepMode

__all__ = ["CompileError", "CompileMode", "CompiledStep", "StepMode"]
