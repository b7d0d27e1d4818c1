"""The scalar that lets a trace optimizer take the place of one that minimises a loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd.graph import Node

from torchtrace._checks import Scalar

BackwardHook = Callable[[Tensor], None]

_BACKWARD_CALLS = (Tensor.backward, torch.autograd.backward)
# Operations that leave a scalar in proportion to itself, provided that only one input has a gradient.
_PROPORTIONAL = frozenset(
    f"{name}Backward{overload}"
    for name in (
        *("Mul", "Div", "Neg", "Mean", "Sum", "Add", "Sub", "Stack"),
        *("Alias", "Clone", "ToCopy", "View", "Squeeze", "Unsqueeze", "Expand", "Select"),
    )
    for overload in "01"
)


class _ValueGradient(torch.autograd.Function):
    """Has the value of the loss but the gradient of the (mean) value, which exists even when δ = 0."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, td_error: Scalar, on_backward: BackwardHook) -> Tensor:
        ctx.shape, ctx.on_backward = value.shape, on_backward
        if not isinstance(td_error, Tensor):
            return torch.full(
                (), 0.5 * td_error * td_error, dtype=torch.promote_types(value.dtype, torch.float32)
            )
        return td_error.square().mean().mul_(0.5)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        ctx.on_backward(scale)
        return (scale / ctx.shape.numel()).expand(ctx.shape), None, None


class TDLoss(Tensor):
    """A loss that may be scaled, but refuses ``backward()`` once anything else is mixed in."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _BACKWARD_CALLS:
                _check_unmixed([args[0]] if isinstance(args[0], Tensor) else list(args[0]))
            result = function(*args, **(kwargs or {}))
            # What is cut off from the graph, such as a value for a log, is an ordinary tensor again.
            tracked = type(result) is Tensor and result.requires_grad
            return result.as_subclass(cls) if tracked else result

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)


def td_loss(value: Tensor, td_error: Scalar, on_backward: BackwardHook) -> Tensor:
    """½δ². The backward pass first calls ``on_backward`` with the number it was multiplied by."""
    loss = _ValueGradient.apply(value, td_error, on_backward)
    if isinstance(loss, FakeTensor):
        raise RuntimeError("td_loss cannot be traced; pass td_error= and grads= to step() instead")
    return loss.as_subclass(TDLoss) if loss.requires_grad else loss


def _check_unmixed(roots: list[Tensor]) -> None:
    if len(roots) != 1 or not _is_multiple_of_td_loss(roots[0].grad_fn):
        raise RuntimeError(
            "td_loss may only be multiplied by a number: another term, or another td_loss, would enter "
            "the eligibility trace. Call backward() and step() once for each td_loss, use streams= for a "
            "batch, and give other losses an optimizer of their own."
        )


def _is_multiple_of_td_loss(node: Node | None) -> bool:
    while node is not None and node.name() in _PROPORTIONAL:
        inputs = [parent for parent, _ in node.next_functions if parent is not None]
        divides_by_loss = node.name().startswith("Div") and node.next_functions[0][0] is None
        node = inputs[0] if len(inputs) == 1 and not divides_by_loss else None
    return hasattr(node, "on_backward")
