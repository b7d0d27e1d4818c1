"""Finds the classes that a config names."""

import pkgutil
from typing import TypeVar

from torchtrace.errors import UsageError

T = TypeVar("T")


def find_class(key: str, path: str, base: type[T]) -> type[T]:
    """Only subclasses of ``base`` pass, so a config from elsewhere cannot call just any function."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{key}: cannot import {path!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{key}: {path!r} is not a subclass of {base.__name__}")
    return found
