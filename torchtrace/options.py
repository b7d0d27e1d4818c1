"""Typed options. Each part declares its own, with their defaults, and a run's config is made of them."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from torchtrace.errors import UsageError
from torchtrace.spaces import Task

T = TypeVar("T")

NUMBER = "number"
"""Marks an int as an input of the step, as every float is. All else is compiled in."""
INCIDENTAL = "incidental"
"""Marks an option that says where or how a run is carried out, not what the experiment is."""


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _infinity_as_none(value: Any) -> Any:
    return None if value == math.inf or str(value).lower() in ("inf", "infinity") else value


NOT_A_FLAG = BeforeValidator(_not_a_flag)
OR_INFINITE = BeforeValidator(_infinity_as_none)
Real = Annotated[float, Field(allow_inf_nan=False), NOT_A_FLAG]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Positive = Annotated[Real, Field(gt=0)]
Whole = Annotated[int, Field(ge=0, lt=2**53), NOT_A_FLAG]
Count = Annotated[Whole, Field(ge=1)]


class Schedule(NamedTuple):
    """Moves in a straight line from ``start`` to ``end`` over a ``fraction`` of the run, and stays there."""

    start: float
    end: float
    fraction: float = 1.0
    rewinds: bool = False
    """Whether it goes back when the run is extended, as a step size must for learning to go on."""


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, serialize_by_alias=True, defer_build=True
    )
    unwatched: ClassVar[bool] = True

    def unused(self, task: Task | None) -> dict[str, str]:
        """The dotted keys that these values leave without effect, each with the setting that does so."""
        sections = {name: value for name, value in self if isinstance(value, Options)}
        return {
            f"{name}.{key}": why for name, part in sections.items() for key, why in part.unused(task).items()
        }

    @classmethod
    def marked(cls, mark: str) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            if mark in field.metadata:
                yield name
            if isinstance(field.default, Options):
                yield from (f"{name}.{key}" for key in field.default.marked(mark))

    def with_numbers(self, convert: Callable[[str, Any], Any], prefix: str = "") -> Self:
        """A copy with ``convert(key, value)`` in place of each number, and of each list of floats."""
        whole = set(self.marked(NUMBER))

        def visit(key: str, value: Any) -> Any:
            if isinstance(value, Options):
                return value.with_numbers(convert, f"{prefix}{key}.")
            if isinstance(value, dict):
                return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
            items = value if isinstance(value, list) and value else [value]
            is_number = key in whole or all(isinstance(item, float) for item in items)
            return convert(prefix + key, value) if is_number else value

        return self.model_copy(update={name: visit(name, value) for name, value in self})


def without_effect(condition: object, cause: str, *keys: str) -> dict[str, str]:
    """For ``Options.unused``."""
    return dict.fromkeys(keys, cause) if condition else {}


def is_path(name: object) -> bool:
    """Whether a name is to be imported, as ``my.module.Class`` is."""
    return isinstance(name, str) and ("." in name or ":" in name)


def find(key: str, path: str) -> object:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        cause = (
            "it was defined in a script or a notebook; move it into a module"
            if str(path).startswith("__main__")
            else error
        )
        raise UsageError(f"{key}: cannot import {path!r}: {cause}") from error


def find_class(key: str, path: str, base: type[T]) -> type[T]:
    """Only subclasses of ``base`` pass, so a config from elsewhere cannot call just any function."""
    found = find(key, path)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{key}: {path!r} is not a subclass of {base.__name__}")
    return found


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def with_defaults(function: Callable[..., Any], given: dict[str, Any], skip: Iterable[str]) -> dict[str, Any]:
    """``given`` over the plain defaults of a signature, with a 1 that is typed for a float made 1.0."""
    values = {}
    for name, parameter in inspect.signature(function).parameters.items():
        default, value = parameter.default, given.get(name, parameter.default)
        if name in given or (name not in skip and isinstance(default, int | float | str | tuple)):
            is_float = isinstance(default, float) or "float" in str(parameter.annotation)
            if isinstance(default, float) and isinstance(value, str):
                raise ValueError(f"{name} should be a number, got {value!r}")
            values[name] = float(value) if is_float and type(value) is int else value
            values[name] = list(value) if isinstance(value, tuple) else values[name]
    return values | {name: value for name, value in given.items() if name not in values}
