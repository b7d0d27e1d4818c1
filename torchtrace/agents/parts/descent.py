"""A torch optimizer, as part of an agent's state."""

from collections import defaultdict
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
        kind = options.find_optimizer(options.optimizer.name)
        self._keys = network.trainable
        weights = network.init()
        params = [weights[key].requires_grad_() for key in self._keys]
        kwargs = {key: tuple(v) if isinstance(v, list) else v for key, v in options.optimizer.kwargs.items()}
        # The foreach kernels refuse a step size that is a tensor.
        self._optimizer = construct(kind, params, kwargs, lr=options.lr, foreach=False)
        if len(self._optimizer.param_groups) > 1:
            raise UsageError(
                f"optimizer: {kind.__name__} makes several parameter groups, and training has one"
            )
        if kind.__module__.startswith("torch."):  # each step brings its own, so runs can share a step
            self._optimizer.defaults["lr"] = self._optimizer.param_groups[0]["lr"] = None
        # A few, such as Adagrad, make their state in their constructor.
        self._first_state = {"each": tuple(self._optimizer.state.get(p, {}) for p in params), "group": {}}

    def step(
        self,
        weights: Weights,
        state: DescentState,
        grads: Weights,
        numbers: DescentOptions,
        lr: Tensor | None = None,
    ) -> tuple[Weights, DescentState]:
        if numbers.max_grad_norm is not None:
            norm = torch.nn.utils.get_total_norm(grads.values(), foreach=False)
            shrink = (numbers.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            grads = {key: grad * shrink for key, grad in grads.items()}
        # The optimizer works in place, so it is lent copies.
        state = map_leaves(_copy, state or self._first_state)
        params = [weights[key].clone() for key in self._keys]
        for key, param in zip(self._keys, params, strict=True):
            param.grad = grads[key]
        optimizer = self._optimizer
        own_state, own_groups = optimizer.state, optimizer.param_groups
        given = own_groups[0] | {
            "lr": numbers.current["learning_rate"] if lr is None else lr,
            "params": params,
        }
        optimizer.state = defaultdict(dict, zip(params, state["each"], strict=True))
        optimizer.param_groups = [given | state["group"]]
        try:
            optimizer.step()
            changed = {
                k: v
                for k, v in optimizer.param_groups[0].items()
                if k in state["group"] or v is not given.get(k)
            }
            state = {"each": tuple(dict(optimizer.state[param]) for param in params), "group": changed}
        finally:
            optimizer.state, optimizer.param_groups = own_state, own_groups
        return weights | {key: param.detach() for key, param in zip(self._keys, params, strict=True)}, state

    def follow(
        self,
        weights: Weights,
        state: DescentState,
        changes: Weights,
        numbers: DescentOptions,
        active: Tensor,
        lr: Tensor | None = None,
    ) -> tuple[Weights, DescentState]:
        """Move along the mean of the environments' changes. With none ``active``, the optimizer rests too."""
        grads = {key: -(change.mean(0) if len(active) > 1 else change) for key, change in changes.items()}
        moved, after = self.step(weights, state, grads, numbers, lr)

        def choose(new: Any, old: Any) -> Any:
            return torch.where(active.any().to(new.device), new, old) if isinstance(new, Tensor) else new

        moved = weights | {key: choose(moved[key], weights[key]) for key in self._keys}
        return moved, map_leaves(choose, after, state) if state else after


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
