"""Gradients for the trace optimizers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.optim import per_stream_grads


def stream_gradients(
    network: nn.Module, function: Callable[..., Tensor], *inputs: Nest
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Each environment's output and gradient. ``function`` maps a batch of one to a scalar."""
    if len(leaves(inputs)[0]) > 1:
        return per_stream_grads(network, function, *map_leaves(lambda leaf: leaf.unsqueeze(1), inputs))
    # For one environment, plain autograd does the same with far less overhead than vmap.
    output = function(network, *inputs)
    params: list[Tensor] = [p for p in network.parameters() if p.requires_grad]
    grads = torch.autograd.grad(output, params, materialize_grads=True)
    return output.detach().unsqueeze(0), dict(zip(params, grads, strict=True))
