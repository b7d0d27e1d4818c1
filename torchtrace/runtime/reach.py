"""Finds the Python objects that a step can read or change.

An attribute or a global counts only if some code that is reached mentions its name, so a trainer's
unrelated counters do not. Nor does an object whose class sets ``unwatched``, beyond what it wraps.
"""

import dataclasses
import dis
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Container, Iterator, Set
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

LONGEST = 1000
"""Of a longer list or dict, only the length and the ends are watched."""
_LARGEST_ARRAY = 1 << 16
_BASES = {"torch", "torchtrace"}
_LIBRARIES = {*_BASES, "gymnasium", "numpy", "pydantic", *sys.stdlib_module_names}
_HOLDERS = ("types", "argparse", "collections")
_PLAIN = (int, float, bool, str, type(None))


class Place(NamedTuple):
    label: str
    holder: Any
    names: Container[str] | None = None
    """The keys or attributes that matter; None for all the contents."""


def reachable(*roots: object) -> list[Place]:
    names: set[str] = set()
    while True:
        places: list[Place] = []
        known, seen, waiting = len(names), {}, deque(("", root) for root in roots)
        while waiting:
            label, value = waiting.popleft()
            while getattr(type(value), "unwatched", False):
                value = object.__getattribute__(value, "__dict__").get("__wrapped__")
            if id(value) not in seen:
                seen[id(value)] = value
                for found in _look_into(label, value, names):
                    (places if isinstance(found, Place) else waiting).append(found)  # type: ignore[arg-type]
        if len(names) == known:
            return places


def _look_into(label: str, value: Any, names: set[str]) -> Iterator[Place | tuple[str, Any]]:
    """The places in a value, and the values that it leads to."""
    if type(value) in _PLAIN:
        return
    if isinstance(value, dict | list | tuple | Tensor | FunctionType) and getattr(value, "__dict__", None):
        yield from _named(label, vars(value), names)
    if isinstance(value, dict | list | deque | set | tuple):
        if not isinstance(value, tuple):
            yield Place(label, value)
        if len(value) <= LONGEST:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{label}[{key!r:.40}]", item) for key, item in items)
    elif isinstance(value, Tensor):
        if value.requires_grad:
            yield Place(label, value, {"_backward_hooks"})
    elif isinstance(value, np.ndarray):
        if value.nbytes <= _LARGEST_ARRAY and not value.dtype.hasobject:
            yield Place(label, value)
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        yield Place(label, getattr(value, "bit_generator", value))
    elif "next" in names and isinstance(value, Iterator) and _package(type(value).__module__) in _LIBRARIES:
        raise RuntimeError(f"it uses the iterator {label}, which would advance only once")
    elif isinstance(value, MethodType):
        yield from ((label or "self", value.__self__), (label, value.__func__))
    elif isinstance(value, functools.partial):
        yield label, (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod | property):
        yield label, getattr(value, "fget", None) or getattr(value, "__func__", None)
    elif isinstance(value, FunctionType):
        yield from _look_into_function(value, names)
    elif isinstance(value, ModuleType):
        if _package(value.__name__) not in _LIBRARIES:
            yield from _named(label, vars(value), names)
    elif isinstance(value, type):
        yield from _look_into_class(value, names)
    else:
        yield from _look_into_instance(label, value, names)


def _look_into_function(function: FunctionType, names: set[str]) -> Iterator[Place | tuple[str, Any]]:
    yield "", getattr(function, "__wrapped__", None)
    if _package(function.__globals__.get("__name__", "")) in _LIBRARIES:
        return
    names |= _mentioned(function.__code__)
    yield from _named("", function.__globals__, _globals_of(function.__code__))
    yield function.__name__, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Place(name, cell, {"cell_contents"})
        if cell != type(cell)():
            yield name, cell.cell_contents


def _look_into_class(kind: type, names: set[str]) -> Iterator[Place | tuple[str, Any]]:
    # Torch calls a subclass's methods, such as forward, though no code of the user's names them.
    called = (names | _mentioned_by_bases(kind)) - {"__init__", "__dict__"}
    for base in kind.__mro__:
        if _package(base.__module__) not in _LIBRARIES:
            members = {
                name: value
                for name, value in vars(base).items()
                if name in called or (_is_special(name) and isinstance(value, FunctionType))
            }
            yield Place(base.__name__, base, {name for name in members if not name.startswith("__")})
            yield from ((f"{base.__name__}.{name}", value) for name, value in members.items())


def _look_into_instance(label: str, value: Any, names: set[str]) -> Iterator[Place | tuple[str, Any]]:
    kind: Any = type(value)
    if _package(kind.__module__) in _LIBRARIES - _BASES and kind.__module__ not in _HOLDERS:
        return
    yield label, kind
    label = label if label[:1].isidentifier() and len(label) < 30 else kind.__name__
    read = names | _mentioned_by_bases(kind)
    if kind.__module__ == "collections" or (names & {"vars", "__dict__", "asdict"} and _is_a_record(value)):
        read = read | getattr(value, "__dict__", {}).keys()
    slots = {name for name in read if isinstance(getattr(kind, name, None), MemberDescriptorType)}
    if slots:
        yield Place(label, value, slots)
        yield from ((f"{label}.{name}", getattr(value, name, None)) for name in slots)
    yield from _named(label, getattr(value, "__dict__", {}), read)


def _named(label: str, values: dict[str, Any], names: Set[str]) -> Iterator[Place | tuple[str, Any]]:
    yield Place(label, values, names)
    yield from (
        (f"{label}.{name}".lstrip("."), value) for name, value in list(values.items()) if name in names
    )


@functools.cache
def _mentioned_by_bases(kind: type) -> frozenset[str]:
    """The names that torch's classes, or ours, among a class's bases define or use."""
    names: set[str] = set()
    for base in kind.__mro__:
        if _package(base.__module__) in _BASES:
            names |= vars(base).keys()
            for member in vars(base).values():
                function = member.fget if isinstance(member, property) else member
                if isinstance(function, FunctionType):
                    names |= _mentioned(getattr(inspect.unwrap(function), "__code__", function.__code__))
    return frozenset(name for name in names if not name.startswith("__"))


def _mentioned(code: CodeType) -> set[str]:
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    return names.union(*(_mentioned(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _globals_of(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME"))}
    return names.union(*(_globals_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_special(name: str) -> bool:
    """A method that Python calls for an operator."""
    return name.startswith("__") and not name.endswith("init__")


def _is_a_record(value: Any) -> bool:
    return type(value).__module__ in _HOLDERS or dataclasses.is_dataclass(value)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
