"""σ as a function of the state, or of the state and the action."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchtrace._nest import Nest, map_leaves


def resolve_sigma(options: dict[str, Any], obs: Nest, action: Tensor) -> dict[str, Any]:
    """Replace a callable ``sigma`` by its values. It sees one flat batch, as a network does."""
    sigma = options.get("sigma")
    if not callable(sigma):
        return options
    parameters = inspect.signature(getattr(sigma, "forward", sigma)).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    arguments = (obs, action) if len(required) > 1 else (obs,)
    if len(arguments) > 1 and options.get("form") == "sampled":
        raise ValueError("form='sampled' is biased if sigma depends on the action: use 'control_variate'")
    with torch.no_grad():
        values = torch.as_tensor(sigma(*map_leaves(lambda leaf: leaf.flatten(0, action.ndim - 1), arguments)))
    values = values.float() if values.dtype == torch.bool else values
    return {**options, "sigma": values.reshape(action.shape) if values.ndim else values}
