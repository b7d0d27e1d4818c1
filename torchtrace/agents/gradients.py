"""Gradients for the trace optimizers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchtrace._nest import Nest


def stream_gradients(
    network: nn.Module, function: Callable[..., Tensor], *inputs: Nest
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Each environment's output and gradient. ``function`` maps a batch of one to a scalar."""
    output = function(network, *inputs)
    params: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
    grads = torch.autograd.grad(output, params, materialize_grads=True)
    return output.detach().unsqueeze(0), dict(zip(params, grads, strict=True))
