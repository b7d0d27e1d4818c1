"""Keeps an optimizer's ``state`` and its packed buffers as two views of the same memory."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from torchtrace.optim.packing import Block, pack

SHARED = "shared"
"""The key in ``optimizer.state`` of what belongs to no one parameter."""


def state_dtype(params: Iterable[Tensor]) -> torch.dtype:
    """Traces are sums of many small terms, so they are never narrower than float32."""
    return torch.float64 if any(p.dtype == torch.float64 for p in params) else torch.float32


class Layout:
    """Buffers for the optimizer as it is now, filled from whatever ``state`` holds.

    ``state`` stays the authority. When anything replaces its tensors or changes the parameters
    (loading, copying, moving, freezing), ``is_current`` turns false and a new layout takes over.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        streams: tuple[int, ...],
        weight_state: tuple[str, ...],
        scalar_state: tuple[str, ...],
    ) -> None:
        self.streams, self._groups = streams, optimizer.param_groups
        self._state = cast(dict[Any, dict[str, Tensor]], optimizer.state)
        self.params = list(dict.fromkeys(p for g in self._groups for p in g["params"] if p.requires_grad))
        _check_params(self.params)
        self.dtype, self.device = state_dtype(self.params), self.params[0].device

        # Frozen parameters lose their state, so that an old trace cannot come back when they thaw.
        before = dict(self._state)
        for param in self.params:
            if any(
                held.shape != (*streams, *param.shape)
                for held in [before.get(param, {}).get(name) for name in weight_state]
                if held is not None
            ):
                raise ValueError(
                    "a parameter has changed shape since its trace was made: build a new optimizer"
                )
        self._state.clear()
        self.packed = pack(self._groups, streams, self.dtype)
        for block in self.packed:
            for name in weight_state:
                moved = [self._carried_over(before.get(p, {}).get(name), p) for p in block.params]
                block.state[name] = block.gather(moved).contiguous()
                for param, view in zip(block.params, block.scatter(block.state[name]), strict=True):
                    self._state[param][name] = view
        # A compiler fuses better when it sees each parameter in its own shape.
        self.separate = [
            Block([param], block.group, streams, self.dtype, dict(self._state[param]))
            for block in self.packed
            for param in block.params
        ]

        self.scalars = {name: self._zeros(streams, self.dtype) for name in scalar_state}
        self.step, self.non_finite = self._zeros((), torch.int64), self._zeros((), torch.bool)
        self._state[SHARED] = {**self.scalars, "step": self.step, "non_finite": self.non_finite}
        for name, tensor in before.get(SHARED, {}).items():
            self._state[SHARED][name].copy_(tensor)

        self._held = [(key, name, t) for key, entry in self._state.items() for name, t in entry.items()]
        self._tensors = [tensor for _, _, tensor in self._held]
        self._signature = self._describe()

    def is_current(self, optimizer: torch.optim.Optimizer) -> bool:
        state = self._state
        return (
            optimizer.state is state
            and optimizer.param_groups is self._groups
            and self.is_intact()
            and all(state[key].get(name) is tensor for key, name, tensor in self._held)
        )

    def is_intact(self) -> bool:
        """Whether the parameters keep their form, and the state its place in memory."""
        return self._describe() == self._signature

    def dense_grads(self, grads: Mapping[Tensor, Tensor] | None) -> list[Tensor]:
        """A gradient for each of ``params``, from ``grads`` or else ``.grad``. A missing one is zero."""
        found: list[Any] = (
            [p.grad for p in self.params] if grads is None else list(map(grads.get, self.params))
        )
        for index, grad in enumerate(found):
            if grad is None:
                found[index] = self.params[index].new_zeros((*self.streams, *self.params[index].shape))
            elif grad.is_sparse:
                found[index] = grad.to_dense()
        return found

    def _carried_over(self, held: Tensor | None, param: Tensor) -> Tensor:
        if held is None:
            return self._zeros((*self.streams, *param.shape), self.dtype)
        return held.to(self.device, self.dtype, copy=True)

    def _describe(self) -> tuple[Any, ...]:
        params = [
            (id(p), p.requires_grad, p.dtype, p.device, p.shape, p.is_contiguous())
            for group in self._groups
            for p in group["params"]
        ]
        return params, len(self._groups), *map(Tensor.data_ptr, self._tensors)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)


def _check_params(params: list[Tensor]) -> None:
    if not params:
        raise ValueError("every parameter is frozen, so there is nothing to train")
    if any(p.is_complex() for p in params):
        raise TypeError("trace optimizers need real parameters, not complex ones")
    if len({p.device for p in params}) > 1:
        raise ValueError("trace optimizers need all their parameters on one device")
