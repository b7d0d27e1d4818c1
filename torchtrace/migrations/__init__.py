"""Brings what an earlier release stored into today's format. It all works on plain data.

A new option needs no migration, since a stored config takes the default of any that it lacks.
"""

from typing import Any

from torchtrace.errors import UsageError
from torchtrace.migrations import buffer_1, run_1

FORMAT = 2
"""Of checkpoints, run configs, optimizer state and buffer state."""


def optimizer_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had an entry "shared" beside the parameters'."""
    _format("this optimizer state", saved.get("format", FORMAT))
    entries = dict(saved["state"])
    if shared := entries.pop("shared", None):
        first = next(iter(entries))
        entries[first] = entries[first] | shared
    return saved | {"state": entries}


def buffer_state(saved: dict[str, Any]) -> dict[str, Any]:
    return buffer_1.upgrade(saved) if _format("this buffer state", saved["format"]) == 1 else saved


def is_stored_config(values: dict[str, Any]) -> bool:
    """Format 1 did not say so, but listed every agent's options."""
    return "format" in values or values.keys() >= {"weight_exponent", "entropy", "behaviour_probs"}


def config(values: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    return run_1.upgrade_config(values) if _format("this config", values.pop("format", 1)) == 1 else values


def checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Its ``format`` stays, since it is also that of the environment's file."""
    return run_1.upgrade(saved) if _format("this checkpoint", saved["format"]) == 1 else saved


def environments(saved: Any, stored_format: int) -> dict[str, Any]:
    return run_1.upgrade_environments(saved) if stored_format == 1 else saved


def _format(what: str, number: int) -> int:
    if number > FORMAT:
        raise UsageError(f"{what} has format {number}, which needs a newer torchtrace")
    return number
