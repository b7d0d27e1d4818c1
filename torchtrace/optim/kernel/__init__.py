"""Runs a step rule on the CPU as one Numba kernel, for ``TraceOptimizer.step`` in users' own loops."""
