"""The built-in networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchtrace._nest import Nest, leaves
from torchtrace.nets.features import Flat

# A mean may pass the bound a little, so that the bound itself takes no infinite weight.
_REACH = 1.1
# Without a floor the deviation can collapse, and the gradient of log π grows without bound.
_MIN_DEVIATION = 0.05


class Encoder(nn.Module):
    """Puts the features of an observation's parts side by side. Each part's module has a ``size``."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.size: int = sum(part.size for part in parts)  # type: ignore[misc]

    def forward(self, obs: Nest) -> Tensor:
        features = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


class GaussianHead(nn.Module):
    """Turns a network's outputs into the means, and then the deviations, of continuous actions.

    If ``bounded``, actions are on a scale of ±1. A policy that strayed far outside it would see all
    its actions clipped alike, and learn nothing more, so it is kept inside.
    """

    def __init__(self, *, bounded: bool) -> None:
        super().__init__()
        self.bounded = bounded

    def forward(self, outputs: Tensor) -> Tensor:
        mean, spread = outputs.chunk(2, -1)
        if self.bounded:
            return torch.cat([mean / (1 + mean.abs()) * _REACH, spread.sigmoid() + _MIN_DEVIATION], -1)
        return torch.cat([mean, nn.functional.softplus(spread) + _MIN_DEVIATION], -1)


def activation(shape: Sequence[int], layer_norm: bool) -> list[nn.Module]:
    """The streaming recipe puts a LayerNorm without parameters before each LeakyReLU."""
    return (
        [nn.LayerNorm(list(shape), elementwise_affine=False), nn.LeakyReLU()] if layer_norm else [nn.ReLU()]
    )


def dense(widths: Sequence[int], *, layer_norm: bool) -> list[nn.Module]:
    """The layers from the first width to the last."""
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, width), *activation([width], layer_norm)]
    return [*layers, nn.Linear(widths[-2], widths[-1])]


@torch.no_grad()
def linear(encoder: Encoder, outputs: int, bias: bool | None, start: Sequence[float] | None) -> nn.Sequential:
    """By default, binary features get no bias, which would tie the entries of a table together."""
    bias = any(isinstance(part, Flat) for part in encoder.parts) if bias is None else bias
    layer = nn.Linear(encoder.size, outputs, bias=bias)
    for weight in layer.parameters():
        weight.zero_()
    if start is not None:
        layer.weight.copy_(torch.tensor(start))
    return nn.Sequential(encoder, layer)


@torch.no_grad()
def sparsify(network: nn.Module, sparsity: float) -> None:
    """Start the biases, and about this share of the weights, at zero.

    The weights that are kept go to the layers in proportion to fan-in plus fan-out, since an equal
    share everywhere would leave a small first layer dead.
    """
    layers = [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    matrices = [layer.weight.view(len(layer.weight), -1) for layer in layers]
    per_fan = (1 - sparsity) * sum(m.numel() for m in matrices) / sum(sum(m.shape) for m in matrices)
    for layer, matrix in zip(layers, matrices, strict=True):
        kept_per_unit = max(1, round(per_fan * sum(matrix.shape) / len(matrix)))
        matrix.mul_(torch.rand_like(matrix).argsort(-1) < kept_per_unit)
        if layer.bias is not None:
            layer.bias.zero_()
