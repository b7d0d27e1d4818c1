"""An optimizer's ``state``, arranged for its rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchtrace.optim.functional import initial_state, state_dtype
from torchtrace.optim.rule import Rule


class Layout:
    """The state for the optimizer as it is now, filled from whatever ``optimizer.state`` holds.

    That stays the authority. When anything replaces its tensors or changes the parameters (loading,
    copying, moving, freezing), ``is_current`` turns false and a new layout takes over. What belongs to
    no one parameter is kept with the first, since torch's tools take every key for a parameter.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, rule: Rule, streams: tuple[int, ...]) -> None:
        self.rule, self.streams = rule, streams
        self._state, self._groups = optimizer.state, optimizer.param_groups
        # A tied weight that is listed twice is still one weight.
        group_of = {p: k for k, group in enumerate(self._groups) for p in group["params"] if p.requires_grad}
        self.params: list[Tensor] = list(group_of)
        self.group_numbers = list(group_of.values())
        _check_params(self.params)
        self.dtype, self.device = state_dtype(self.params), self.params[0].device

        self.state = initial_state(rule, self.params, streams)
        self.step = torch.zeros((), dtype=torch.int64, device=self.device)
        self.non_finite = torch.zeros((), dtype=torch.bool, device=self.device)
        shared = {name: self.state[name] for name in rule.scalar_state}
        shared |= {"step": self.step, "non_finite": self.non_finite}
        entries = {
            param: {name: self.state[name][k] for name in rule.weight_state} | ({} if k else shared)
            for k, param in enumerate(self.params)
        }
        # Frozen parameters lose their state, so that an old trace cannot come back when they thaw.
        for key, entry in self._state.items():
            for name, tensor in (shared | entries.get(key, {})).items():
                if name in entry and entry[name].shape != tensor.shape:
                    raise ValueError(
                        "a parameter has changed shape since its trace was made: build a new optimizer"
                    )
                if name in entry and not entry[name].is_meta:
                    tensor.copy_(entry[name])
        self._state.clear()
        self._state.update(entries)

        self._held = [(key, name, t) for key, entry in entries.items() for name, t in entry.items()]
        self._tensors = [tensor for _, _, tensor in self._held]
        self._signature = self._describe()

    def is_current(self, optimizer: torch.optim.Optimizer) -> bool:
        state = self._state
        return (
            optimizer.state is state
            and optimizer.param_groups is self._groups
            and self._describe() == self._signature
            and all(state[key].get(name) is tensor for key, name, tensor in self._held)
        )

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

    def _describe(self) -> tuple[Any, ...]:
        params = [
            (id(p), p.requires_grad, p.dtype, p.device, p.shape, p.is_contiguous())
            for group in self._groups
            for p in group["params"]
        ]
        return params, len(self._groups), *map(Tensor.data_ptr, self._tensors)


def _check_params(params: list[Tensor]) -> None:
    if not params:
        raise ValueError("every parameter is frozen, so there is nothing to train")
    if any(p.is_complex() for p in params):
        raise TypeError("trace optimizers need real parameters, not complex ones")
    if len({p.device for p in params}) > 1:
        raise ValueError("trace optimizers need all their parameters on one device")
