"""Large products in bfloat16. The weights, and all that follows a product, stay as they are."""

import torch
from torch import Tensor, nn

from torchtrace.errors import UsageError

# Below this many weights, converting costs more than the quicker product saves.
_FEWEST_WEIGHTS = 1 << 14


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        product = (input.bfloat16() @ self.weight.bfloat16().mT).to(input.dtype)
        return product if self.bias is None else product + self.bias


class _Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        product = self._conv_forward(input.bfloat16(), self.weight.bfloat16(), None).to(input.dtype)
        return product if self.bias is None else product + self.bias[:, None, None]


def use_bfloat16(network: nn.Module) -> None:
    for layer in network.modules():
        narrow = {nn.Linear: _Linear, nn.Conv2d: _Conv2d}.get(type(layer))
        if narrow and torch.numel(layer.weight) >= _FEWEST_WEIGHTS:  # type: ignore[arg-type]
            layer.__class__ = narrow


def check_bfloat16(networks: list[nn.Module]) -> None:
    if not any(isinstance(layer, _Linear | _Conv2d) for network in networks for layer in network.modules()):
        raise UsageError(f"precision: has no effect with no Linear or Conv2d of {_FEWEST_WEIGHTS:,} weights")
