"""Carries out an optimizer's steps, in the kernel or on tensors. Both run the same rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchtrace._checks import is_readable
from torchtrace._nest import leaves
from torchtrace.errors import warn_once
from torchtrace.optim.adapter import distributed
from torchtrace.optim.adapter.layout import Layout
from torchtrace.optim.adapter.pending import PendingLoss
from torchtrace.optim.adapter.reader import PlainReader, Reader
from torchtrace.optim.functional import TraceState, apply_rule, is_faulty
from torchtrace.optim.kernel.engine import Kernel
from torchtrace.optim.rule import Flag, NonFiniteError, Transition

_STEPS_BETWEEN_CHECKS = 1000


class Stepper:
    """All that changes between steps is here, where wrappers such as Lightning's share it."""

    unwatched = True
    """To a compiled step, all this follows from the optimizer's own attributes."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._layout: Layout | None = None
        self.pending: PendingLoss | None = None

    def prepare(self) -> Layout:
        optimizer = self._optimizer
        if self._layout is None or not self._layout.is_current(optimizer):
            streams = () if optimizer.streams is None else (optimizer.streams,)
            # The state must be real even if the first step is traced, or follows a validation pass.
            with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
                self._layout = layout = Layout(optimizer, optimizer.definition(), streams)
            # A kernel runs the rule's Python once, which a user's own rule may not expect.
            is_ours = getattr(layout.rule.change, "__module__", "").startswith("torchtrace.")
            wanted = is_ours if optimizer.compile == "auto" else optimizer.compile
            self._kernel: Kernel | None = None
            self._kernel_suits = wanted and Kernel.suits(layout)
            dutch = optimizer.param_groups[0]["trace"] == "dutch"
            self._reader, self._plain_reader = Reader(layout, dutch=dutch), PlainReader(layout, dutch=dutch)
            self._replicas_checked, self._unchecked_steps = False, 0
        return self._layout

    @property
    def reader(self) -> Reader:
        is_plain = self._kernel_suits and not self._optimizer.streams and not torch.compiler.is_compiling()
        return self._plain_reader if is_plain else self._reader

    def hold(self, pending: PendingLoss) -> None:
        """Called as a td_loss starts its backward pass."""
        if self.pending is not None:
            layout = self.prepare()
            if any(p.grad is not None and p.grad.any() for p in layout.params):
                raise RuntimeError(
                    "two td_loss gradients cannot be accumulated into one step: each has its own TD error. "
                    "Call step() after each backward(), or use streams= for parallel environments."
                )
            dropped, self.pending = self.pending, None
            if dropped is not pending:
                # The caller chose not to learn from that step, but the step still happened.
                self.update(layout, dropped.transition, {}, None, True)
        self.pending = pending

    def update(
        self,
        layout: Layout,
        transition: Transition,
        grads: Mapping[Tensor, Tensor] | None,
        scale: Any,
        skip: Flag,
    ) -> None:
        shared = self._optimizer.distributed and distributed.has_peers()
        is_ordinary = skip is False and scale is None and not shared and not torch.compiler.is_compiling()
        if is_ordinary and self._kernel_suits and (kernel := self._current_kernel(layout)):
            kernel.update(transition, layout.dense_grads(grads))
            return
        with torch.no_grad():
            dense = [grad.to(layout.dtype) for grad in layout.dense_grads(grads)]
            dense = dense if scale is None else [grad / scale for grad in dense]
            self._update_tensors(layout, transition, dense, skip, shared=shared)

    def check_finite(self, layout: Layout) -> None:
        self._unchecked_steps = 0
        if layout.non_finite:
            layout.non_finite.zero_()
            raise NonFiniteError

    def _update_tensors(
        self, layout: Layout, transition: Transition, grads: list[Tensor], skip: Flag, *, shared: bool
    ) -> None:
        """Reads a value only on the CPU. Elsewhere it masks a non-finite step, and flags it for later."""
        if not isinstance(transition.td_error, Tensor):
            transition = Transition(*torch.tensor(transition[:3], dtype=layout.dtype), *transition[3:])  # type: ignore[call-arg]
        faulty = is_faulty(grads, transition, streams=bool(layout.streams), skip=skip)
        if shared:
            if not self._replicas_checked:
                distributed.check_replicas(layout.params)
                self._replicas_checked = True
            faulty = faulty | distributed.on_any_rank(faulty.any())
        if not is_readable(faulty):
            layout.non_finite.logical_or_(faulty.any())
            transition = transition._replace(active=~faulty & transition.active)
        elif faulty.any():
            raise NonFiniteError

        transition = transition._replace(done=transition.done & transition.active)
        groups = [self._optimizer.param_groups[number] for number in layout.group_numbers]
        changes, state = apply_rule(
            layout.rule,
            layout.state,
            grads,
            transition,
            groups,
            streams=bool(layout.streams),
            skip=skip,
            reduction=self._optimizer.reduction,
        )
        changes = distributed.mean_over_ranks(changes) if shared else changes
        for param, change in zip(layout.params, changes, strict=True):
            param.add_(change)
        store(layout, state)
        active = transition.active
        layout.step.add_(active.any() if isinstance(active, Tensor) else int(active))
        if not faulty.is_cpu and not torch.compiler.is_compiling():
            self._unchecked_steps += 1
            if self._unchecked_steps >= _STEPS_BETWEEN_CHECKS:
                self.check_finite(layout)

    def _current_kernel(self, layout: Layout) -> Kernel | None:
        """Built at the first step that needs it, since a compiled step function needs none."""
        if self._kernel is None or not self._kernel.is_current():
            try:
                self._kernel = Kernel(layout, self._optimizer.param_groups, self._optimizer.reduction)
            except Exception as error:
                self._kernel, self._kernel_suits = None, False
                warn_once("The optimizer's rule runs on tensors, as it cannot be made a kernel", error)
        return self._kernel


def store(layout: Layout, state: TraceState) -> None:
    for held, new in zip(leaves(layout.state), leaves(state), strict=True):
        held.copy_(new)
