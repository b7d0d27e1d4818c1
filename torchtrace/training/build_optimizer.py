"""Builds the optimizer that a config names."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torchtrace import optim
from torchtrace.errors import UsageError
from torchtrace.training.config import Config

_TRACE_OPTIMIZERS: dict[str, type[optim.TraceOptimizer]] = {
    "normalized": optim.NormalizedTDLambda,
    "td_lambda": optim.TDLambda,
    "streamx": optim.StreamX,
    "obgd": optim.ObGD,
    "intentional": optim.Intentional,
}


def trace_optimizer(config: Config, module: nn.Module, lr: Tensor, **options: Any) -> optim.TraceOptimizer:
    """``options`` win over the config's."""
    cls = _TRACE_OPTIMIZERS.get(config.optimizer.name)
    if cls is None:
        raise UsageError(f"optimizer: algo={config.algo} needs one of {', '.join(_TRACE_OPTIMIZERS)}")
    if options["trace"] not in cls.trace_kinds:
        raise UsageError(f"trace: optimizer={config.optimizer.name} takes {' or '.join(cls.trace_kinds)}")
    options = {"gamma": config.gamma, "lam": config.lam, **(config.optimizer.model_extra or {}), **options}
    for name, value in options.items():
        if type(value) in (int, float) and name != "streams":
            options[name] = lr.new_tensor(value)
    return _construct(cls, module, lr, {**options, "distributed": False})


def torch_optimizer(config: Config, module: nn.Module, lr: Tensor) -> torch.optim.Optimizer:
    classes = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()}
    cls: Any = classes.get(config.optimizer.name.lower())
    # The last two need a closure, and sparse gradients.
    if cls in (None, torch.optim.Optimizer, torch.optim.LBFGS, torch.optim.SparseAdam):
        raise UsageError(f"optimizer: algo={config.algo} needs a torch optimizer, such as adam or rmsprop")
    # The foreach kernels refuse a step size that is a tensor.
    options = {"foreach": False} if "foreach" in inspect.signature(cls).parameters else {}
    return _construct(cls, module, lr, {**options, **(config.optimizer.model_extra or {})})


def _construct(cls: Any, module: nn.Module, lr: Tensor, options: dict[str, Any]) -> Any:
    try:
        return cls(module.parameters(), lr=lr, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer: {error}") from error
