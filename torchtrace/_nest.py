"""Nests: dicts and tuples of arrays. None is an empty nest.

These run on every step, where ``torch.utils._pytree`` costs several times as much.
"""

from collections.abc import Callable
from typing import Any

Nest = Any
_BRANCHES = (dict, tuple)


def leaves(nest: Nest) -> list[Any]:
    """List the leaves, visiting dict keys in sorted order so that insertion order never matters."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    elif not isinstance(nest, tuple):
        return [] if nest is None else [nest]
    found = []
    for part in nest:
        if isinstance(part, _BRANCHES):
            found += leaves(part)
        elif part is not None:
            found.append(part)
    return found


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply ``function`` to the matching leaves of equally shaped nests, in the order of ``leaves``."""
    if isinstance(nest, dict):
        return {key: map_leaves(function, nest[key], *(o[key] for o in others)) for key in sorted(nest)}
    if isinstance(nest, tuple):
        parts = [map_leaves(function, *matching) for matching in zip(nest, *others, strict=True)]
        return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
    return None if nest is None else function(nest, *others)


def with_leaves(template: Nest, values: list[Any]) -> Nest:
    """The inverse of ``leaves``."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), template)
