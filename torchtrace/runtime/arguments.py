"""The arguments of a ``CompiledStep``: arrays and lists become tensors, and numbers do where that is safe."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves, with_leaves
from torchtrace.runtime.tracing import Graph

NumberTypes = dict[type, torch.dtype]
"""For each kind of number that is passed as a tensor, its dtype."""


def as_tensors(args: Nest) -> Nest:
    """Dicts keep their order, which a step may depend on."""
    if isinstance(args, dict):
        return {key: as_tensors(value) for key, value in args.items()}
    if isinstance(args, tuple) or (
        isinstance(args, list) and any(isinstance(a, Tensor | dict) for a in args)
    ):
        return getattr(args, "_make", tuple)(map(as_tensors, args))
    if isinstance(args, np.ndarray):
        return torch.as_tensor(args if args.flags.writeable and args.flags.c_contiguous else args.copy())
    if isinstance(args, list) and (array := np.array(args)).dtype.kind in "biuf":
        return torch.tensor(array, dtype=torch.get_default_dtype() if array.dtype == np.float64 else None)
    return args.item() if isinstance(args, np.generic) else args


def refilled(template: Nest, values: list[Any]) -> Nest:
    """``with_leaves``, in the template's own order of keys."""

    def ordered(like: Nest, nest: Nest) -> Nest:
        if isinstance(like, dict):
            return {key: ordered(like[key], nest[key]) for key in like}
        return getattr(like, "_make", tuple)(map(ordered, like, nest)) if isinstance(like, tuple) else nest

    return ordered(template, with_leaves(template, values))


def structure(args: Nest) -> str:
    return repr(refilled(args, [0] * len(leaves(args))))


def with_number_types(values: list[Any], types: NumberTypes) -> list[Any]:
    return [
        torch.tensor(value, dtype=types[type(value)]) if type(value) in types else value for value in values
    ]


def safe_number_types(trace_with: Callable[[NumberTypes], Graph]) -> tuple[NumberTypes, Nest]:
    """The most numbers that can be tensors while the step gives the same, and the dtypes of its results.

    A tensor is no key of a dict, and no float to ``isinstance``, so only trying tells.
    """
    plain = trace_with({})
    expected = _outcome(plain)
    dtypes = map_leaves(lambda tensor: tensor.dtype, with_leaves(plain.result, expected[0]))
    floats: list[NumberTypes] = [{float: torch.float64}, {float: torch.get_default_dtype()}]
    whole: NumberTypes = {int: torch.int64}
    for types in (*(each | whole for each in floats), *floats, whole):
        try:
            results, state = _outcome(trace_with(types))
            shared = state.keys() & expected[1].keys()
            outcomes = [
                (outputs, [held[key] for key in shared]) for outputs, held in ((results, state), expected)
            ]
            torch.testing.assert_close(*outcomes, check_dtype=False, equal_nan=True, rtol=1e-5, atol=1e-12)
        except Exception:  # however it fails, it is not the same step
            continue
        return types, dtypes
    return {}, dtypes


def _outcome(graph: Graph) -> tuple[list[Tensor], dict[int, Tensor]]:
    """Its results, and what it leaves in its inputs, from a run on copies."""
    copies = [tensor.detach().clone() for tensor in graph.inputs]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        results = graph.module(*copies)
    return results, {tensor.data_ptr(): copy for tensor, copy in zip(graph.inputs, copies, strict=True)}
