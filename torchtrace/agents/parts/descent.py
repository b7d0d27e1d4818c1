"""A torch optimizer, as part of an agent's state."""

from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from torchtrace._nest import map_leaves
from torchtrace.agents.parts.optimizer import StepSize, construct
from torchtrace.errors import UsageError
from torchtrace.nets.network import Network, Weights
from torchtrace.optim import TraceOptimizer
from torchtrace.options import OR_INFINITE, Positive, find_class, is_path

DescentState = dict[str, Any]
"""Empty until the first step, in which torch's optimizers make their state."""


class DescentOptions(StepSize):
    default_optimizer: ClassVar[str] = "adam"

    max_grad_norm: Annotated[Positive | None, OR_INFINITE] = 10.0

    @staticmethod
    def find_optimizer(name: str) -> type[torch.optim.Optimizer]:
        ours = {key.lower(): getattr(torch.optim, key) for key in torch.optim.__all__ if key[0].isupper()}
        kind = (
            find_class("optimizer", name, torch.optim.Optimizer) if is_path(name) else ours.get(name.lower())
        )
        # LBFGS needs a closure, and SparseAdam sparse gradients.
        unfit = (TraceOptimizer, torch.optim.LBFGS, torch.optim.SparseAdam)
        if kind is None or kind is torch.optim.Optimizer or issubclass(kind, unfit):
            raise UsageError("optimizer: this algo needs a torch optimizer, such as adam or rmsprop")
        return kind


class Descent:
    """Moves a network's weights down a loss's gradient, by the optimizer that ``optimizer=`` chooses."""

    def __init__(self, network: Network, options: DescentOptions) -> None:
        self._keys, self._kind = network.trainable, options.find_optimizer(options.optimizer.name)
        self._kwargs = {
            key: tuple(v) if isinstance(v, list) else v for key, v in options.optimizer.kwargs.items()
        }
        weights = network.init()
        # The foreach kernels refuse a step size that is a tensor.
        params = [weights[key].requires_grad_() for key in self._keys]
        self._optimizer = construct(self._kind, params, self._kwargs, lr=options.lr, foreach=False)

    def step(
        self, weights: Weights, state: DescentState, grads: Weights, numbers: DescentOptions
    ) -> tuple[Weights, DescentState]:
        if numbers.max_grad_norm is not None:
            norm = torch.nn.utils.get_total_norm(grads.values(), foreach=False)
            shrink = (numbers.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            grads = {key: grad * shrink for key, grad in grads.items()}
        # The optimizer works in place, so it is lent copies.
        state = map_leaves(_copy, state)
        params = {key: weights[key].clone() for key in self._keys}
        for key, param in params.items():
            param.grad = grads[key]
        optimizer, own = self._optimizer, (self._optimizer.state, self._optimizer.param_groups)
        if len(own[1]) > 1:
            raise UsageError(
                f"optimizer: {self._kind.__name__} makes several parameter groups, and training has one"
            )
        group = own[1][0] | state.get("group", {}) | {"lr": numbers.current["learning_rate"]}
        optimizer.param_groups = [group | {"params": list(params.values())}]
        optimizer.state = type(own[0])(dict)
        # A few, such as Adagrad, make their state in their constructor.
        each = state["each"] if state else [map_leaves(_copy, own[0].get(p, {})) for p in own[1][0]["params"]]
        optimizer.state.update(zip(params.values(), each, strict=True))
        try:
            optimizer.step()
            after = optimizer.param_groups[0]
            changed = {k: v for k, v in after.items() if k in state.get("group", ()) or group.get(k) is not v}
            each = tuple(dict(optimizer.state[param]) for param in params.values())
        finally:
            optimizer.state, optimizer.param_groups = own
        changed.pop("params")
        return weights | {key: param.detach() for key, param in params.items()}, {
            "each": each,
            "group": changed,
        }


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
