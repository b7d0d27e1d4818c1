"""Random numbers as a function of a seed and a count, so that they are state like any other."""

import math

import torch
from torch import Tensor

# SplitMix64 (Steele et al., 2014), with its constants as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Random:
    """The draws of one step. Eager, taped and compiled steps get the same ones, on any device."""

    def __init__(self, position: Tensor) -> None:
        self._position, self._drawn = position, 0

    @property
    def position(self) -> Tensor:
        """Where the next step starts."""
        return self._position + self._drawn if self._drawn else self._position

    def uniform(self, *shape: int) -> Tensor:
        """Between 0 and 1, and never either."""
        return (_shifted(self._bits(shape), 41).to(torch.get_default_dtype()) + 0.5) * 2.0**-23

    def exponential(self, *shape: int) -> Tensor:
        return -self.uniform(*shape).log()

    def normal(self, *shape: int) -> Tensor:
        return math.sqrt(2) * (2 * self.uniform(*shape) - 1).erfinv()

    def integers(self, high: Tensor | int, *shape: int) -> Tensor:
        """From 0 to ``high`` − 1."""
        return _shifted(self._bits(shape), 11) % high

    def _bits(self, shape: tuple[int, ...]) -> Tensor:
        """Without the generator's last shift, which changes none of the top 31 bits."""
        start, self._drawn = self._drawn, self._drawn + math.prod(shape)
        bits = (self._position + torch.arange(start, self._drawn, device=self._position.device)) * _INCREMENT
        for shift, factor in _ROUNDS:
            bits = (bits ^ _shifted(bits, shift)) * factor
        return bits.view(shape)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, as if unsigned."""
    return (bits >> places) & ((1 << 64 - places) - 1)
