"""Turns a kernel's source into machine code, with Numba. No C++ compiler is needed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic


@functools.cache
def build(source: str, dtype: str) -> Callable[..., bool]:
    """Compile ``kernel`` from ``source``, among the names that ``source.py`` takes for granted."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    real = np.dtype(dtype).type
    names: dict[str, Any] = {
        "real": real,
        "largest": np.finfo(real).max,
        "tiny": np.finfo(real).tiny,
        "inf": math.inf,
        "sqrt": math.sqrt,
        "zeros": np.zeros,
        "pointer": _pointer_to(getattr(numba, dtype)),
        "count_pointer": _pointer_to(numba.int64),
        "add_in_any_order": _add_in_any_order,
    }
    exec(source, names)
    signature = "b1(i8, i8, i8, i8, i8, i8[:, ::1], i8[::1], f8[::1], f8[:, :, ::1])"
    return numba.njit(signature, nogil=True, error_model="numpy")(names["kernel"])


def _pointer_to(element: Any) -> Any:
    """``pointer(address, offset)``. Passing each tensor as an array would cost more than a small step."""

    @intrinsic
    def pointer(_typing: Any, address: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.inttoptr(args[0], context.get_value_type(signature.return_type))
            return builder.gep(start, [args[1]])

        return numba.types.CPointer(element)(numba.int64, numba.int64), emit

    return pointer


@intrinsic
def _add_in_any_order(_typing: Any, left: Any, right: Any) -> Any:
    """Lets a sum be vectorised, while all other arithmetic keeps the order that the rule gave it."""
    return left(left, left), lambda context, builder, signature, args: builder.fadd(*args, flags=["reassoc"])
