"""Runs a rule on the CPU as one kernel, where tensor operations would cost more than their arithmetic."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from numbers import Real
from operator import itemgetter
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtrace._nest import leaves
from torchtrace.optim.adapter.layout import Layout
from torchtrace.optim.functional import is_per_stream
from torchtrace.optim.kernel.source import Shape, write_kernel
from torchtrace.optim.rule import PER_GROUP, NonFiniteError, Transition

# A row's sums are taken in the weights' precision, and must not lose their later terms.
_ROW_SIZE = 4096
# Fewer than this take less time than starting a thread.
_WEIGHTS_PER_THREAD = 1 << 20


class Kernel:
    """The kernel takes bare addresses, so it may run only while its layout is intact."""

    @staticmethod
    def suits(layout: Layout) -> bool:
        return all(
            type(p) in (Tensor, nn.Parameter) and p.is_cpu and p.dtype == layout.dtype and p.is_contiguous()
            for p in layout.params
        )

    def __init__(self, layout: Layout, groups: list[dict[str, Any]], reduction: str) -> None:
        from torchtrace.optim.kernel import jit

        self._layout, self._groups = layout, groups
        options = {name: value for name, value in groups[0].items() if name not in ("params", "param_names")}
        self._per_stream = _per_stream_options(layout, groups)
        if self._per_stream and len(groups) > 1:
            raise TypeError("it has several groups, and a gamma or lam for each stream")
        numbers = tuple(
            name for name, value in options.items() if _is_number(value) and name not in self._per_stream
        )
        self._fixed = {name: value for name, value in options.items() if not _is_number(value)}
        self._keys = set(groups[0])
        # The first is there so that even one number comes as a tuple.
        self._numbers, self._own_numbers = itemgetter(*(numbers := ("lr", *numbers))), itemgetter(*PER_GROUP)
        vectors, scalars, grouped = layout.rule.weight_state, layout.rule.scalar_state, len(groups) > 1
        shape = Shape(
            vectors,
            scalars,
            numbers,
            self._fixed,
            grouped,
            bool(layout.streams),
            _ROW_SIZE,
            self._per_stream,
            reduction,
        )
        source = write_kernel(layout.rule, shape)
        self._kernel, self._stages = jit.build(source.text, str(layout.dtype).split(".")[1]), source.stages

        state = leaves(tuple(layout.state[name] for name in (*vectors, *scalars)))
        self._state = [tensor.data_ptr() for tensor in (*state, layout.step)]
        self._shapes = [(*layout.streams, *param.shape) for param in layout.params]
        rows = _rows(layout)
        self._row_count, self._streams = len(rows), layout.streams[0] if layout.streams else 1
        self._most_threads = self._streams * sum(row[3] for row in rows) // _WEIGHTS_PER_THREAD
        addresses = np.zeros(2 * len(layout.params) + len(self._state), np.int64)
        fields = len(Transition._fields) + len(self._per_stream)
        values = np.zeros(fields * self._streams + len(numbers) + grouped * len(PER_GROUP) * len(groups))
        sums = np.zeros((source.sums, self._streams, len(rows) + 1))
        self._arguments = (self._streams, np.array(rows, np.int64), addresses, values, sums)
        # Packing is several times quicker than assigning a list to an array.
        self._put_addresses = partial(Struct(f"{len(addresses)}q").pack_into, addresses.data, 0)
        self._transition = values[: fields * self._streams].reshape(fields, -1)
        rest = values[self._transition.size :] if layout.streams else values
        self._put_numbers = partial(Struct(f"{len(rest)}d").pack_into, rest.data, 0)

    def is_current(self) -> bool:
        options = self._groups[0]
        return (
            self._per_stream == _per_stream_options(self._layout, self._groups)
            and options.keys() == self._keys
            and self._fixed.items() <= options.items()
        )

    def update(self, transition: Transition, dense: list[Tensor]) -> None:
        layout, dtype, groups = self._layout, self._layout.dtype, self._groups
        held = [*map(Tensor.data_ptr, layout.params), *self._state]
        for index, (grad, shape) in enumerate(zip(dense, self._shapes, strict=True)):
            is_plain = grad.dtype is dtype and grad.is_cpu and grad.is_contiguous() and not grad.is_neg()
            if not (is_plain and grad.shape == shape):
                dense[index] = _fresh(grad, shape, dtype)
        sources = list(map(Tensor.data_ptr, dense))
        # Autograd's zeros have no memory at all, and a gradient must not change while it is read.
        if not all(sources) or not set(sources).isdisjoint(held):
            dense = [_fresh(grad, grad.shape, dtype) for grad in dense]
            sources = list(map(Tensor.data_ptr, dense))
        self._put_addresses(*sources, *held)
        numbers = self._numbers(groups[0])
        if len(groups) > 1:
            numbers += tuple(number for group in groups for number in self._own_numbers(group))
        if layout.streams:
            for cells, field in zip(
                self._transition, (*transition, *map(groups[0].get, self._per_stream)), strict=True
            ):
                cells[:] = field.numpy() if isinstance(field, Tensor) else field
            self._put_numbers(*numbers)
        else:
            self._put_numbers(*transition, *numbers)
        threads = self._most_threads and min(self._most_threads, torch.get_num_threads())
        if not (self._in_threads(threads) if threads > 1 else self._run(0, self._stages, 0, self._row_count)):
            raise NonFiniteError
        torch.autograd.graph.increment_version(layout.params)

    def _run(self, first_stage: int, last_stage: int, first_row: int, last_row: int) -> bool:
        return self._kernel(first_stage, last_stage, first_row, last_row, *self._arguments)

    def _in_threads(self, threads: int) -> bool:
        """Each row keeps its own sums, so the result is the same for any number of threads."""
        shares = pairwise(self._row_count * thread // threads for thread in range(threads + 1))
        firsts, lasts = zip(*shares, strict=True)
        with ThreadPoolExecutor(threads) as pool:
            for stage in range(self._stages - 1):
                if not all(pool.map(partial(self._run, stage, stage + 1), firsts, lasts)):
                    return False
        return self._run(self._stages - 1, self._stages, 0, 0)


def _per_stream_options(layout: Layout, groups: list[dict[str, Any]]) -> tuple[str, ...]:
    if not layout.streams:
        return ()
    return tuple(name for name in ("gamma", "lam") if any(is_per_stream(group[name]) for group in groups))


def _rows(layout: Layout) -> list[tuple[int, ...]]:
    """Stretches of the parameters, each with the size of the whole, which is the distance between streams."""
    sizes = [param.numel() for param in layout.params]
    return [
        (index, group, start, min(_ROW_SIZE, size - start), size)
        for index, (group, size) in enumerate(zip(layout.group_numbers, sizes, strict=True))
        for start in range(0, size or 1, _ROW_SIZE)
    ]


def _fresh(grad: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu").copy_(grad.detach())


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Tensor) and not isinstance(value, bool)
