"""What the optimizer holds between ``td_loss`` and ``step``."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtrace.optim.adapter.td_loss import td_loss
from torchtrace.optim.rule import Transition


class PendingLoss:
    """A transition that is handed to ``hold`` once its loss is differentiated."""

    def __init__(
        self,
        transition: Transition,
        value: Tensor,
        params: list[Tensor],
        streams: int | None,
        hold: Callable[["PendingLoss"], None],
    ) -> None:
        self.transition = transition
        self._value, self._params, self._streams, self._hold = value, params, streams, hold
        self._stream_grads: dict[Tensor, Tensor] | None = None

    def loss(self) -> Tensor:
        return td_loss(self._value, self.transition.td_error, self._on_backward)

    def grads(self, *, scaled: bool) -> dict[Tensor, Tensor] | None:
        """The gradient of each stream's value, or None where ``.grad`` holds all that is needed."""
        # GradScaler's own overflow check counts as an edit.
        if self._stream_grads is not None and not scaled and self._versions != self._grad_versions():
            raise RuntimeError(
                ".grad changed after backward(), but with streams each trace takes its own gradient, so "
                "clipping or unscaling .grad would do nothing. Use per_stream_grads and edit its result."
            )
        return self._stream_grads

    def _on_backward(self, scale: Tensor) -> None:
        self.scale = scale
        self._hold(self)
        if self._streams is None:
            return
        value = self._value
        one_each = torch.eye(self._streams, dtype=value.dtype, device=value.device) * scale
        grads = torch.autograd.grad(
            value,
            self._params,
            one_each.view(-1, *value.shape),
            retain_graph=True,
            is_grads_batched=True,
            allow_unused=True,
        )
        self._stream_grads = {p: g for p, g in zip(self._params, grads, strict=True) if g is not None}
        torch.autograd.Variable._execution_engine.queue_callback(self._remember_versions)

    def _remember_versions(self) -> None:
        self._versions = self._grad_versions()

    def _grad_versions(self) -> list[tuple[int, int] | None]:
        return [None if p.grad is None else (id(p.grad), p.grad._version) for p in self._params]
