"""Learned features of an image field, from a batch of images to ``[B, size]``."""

import math

import torch
from torch import Tensor, nn

from torchtrace.nets.bodies import activation
from torchtrace.spaces import Field

_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALLEST_FOR_NATURE = 36


class ImageFeatures(nn.Module):
    """16 filters of 3×3 for small images, as in MinAtar; DQN's three layers from 36×36 up.

    Of three axes, the channels are the last if the first two are equal or the last is the shortest.
    Otherwise they are the first. A fourth, leading axis is a stack of frames.
    """

    def __init__(self, field: Field, *, layer_norm: bool, pixel_norm: bool = False) -> None:
        super().__init__()
        shape = (1,) * (4 - len(field.shape)) + field.shape
        first, second, third = shape[1:]
        self._shape = shape
        self._order = (0, 2, 3, 1, 4) if first == second or third < min(first, second) else (0, 3, 4, 1, 2)
        height, width, *rest = (shape[axis - 1] for axis in self._order[1:])
        channels = math.prod(rest)

        def activated(output: list[int], axis: int) -> list[nn.Module]:
            if layer_norm and pixel_norm:
                return [_PixelNorm(output[axis], axis), nn.ReLU()]
            return activation(output, layer_norm)

        layers: list[nn.Module] = []
        if min(height, width) < _SMALLEST_FOR_NATURE:
            side = min(3, height, width)
            output = [height - side + 1, width - side + 1, 16]
            # Saved weights are named for their places, so the filters stay second.
            layers += [nn.Identity(), _SmallFilters(channels, 16, side), *activated(output, axis=-1)]
        else:
            layers.append(_ChannelsFirst())
            for filters, side, stride in _NATURE_LAYERS:
                height, width = (height - side) // stride + 1, (width - side) // stride + 1
                output = [filters, height, width]
                layers += [nn.Conv2d(channels, filters, side, stride), *activated(output, axis=-3)]
                channels = filters
        self.layers, self.size = nn.Sequential(*layers, nn.Flatten()), math.prod(output)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.reshape(-1, *self._shape).permute(self._order).flatten(3))


class _SmallFilters(nn.Linear):
    """A convolution with the channels last, which is a linear layer on each patch."""

    def __init__(self, channels: int, filters: int, side: int) -> None:
        super().__init__(channels * side**2, filters)
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        side, (count, height, _, channels) = self.side, input.shape
        if count > 1:
            filters = self.weight.view(-1, side, side, channels).movedim(-1, 1)
            return nn.functional.conv2d(input.movedim(-1, 1), filters).movedim(1, -1) + self.bias
        # For one image, the fixed cost of a convolution is more than that of copying the patches.
        strips = input.flatten(2).unfold(2, side * channels, channels)
        rows = [strips[:, row : height - side + 1 + row] for row in range(side)]
        return super().forward(torch.cat(rows, -1))


class _PixelNorm(nn.LayerNorm):
    """Over the filters at each place, with a learned scale and shift, as in PQN's networks."""

    def __init__(self, filters: int, axis: int) -> None:
        super().__init__(filters)
        self.axis = axis

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(self.axis, -1)).movedim(-1, self.axis)


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return torch.movedim(images, -1, 1)
