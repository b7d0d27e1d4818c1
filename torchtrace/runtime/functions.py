"""Handles, while a step is traced, the torch functions that a graph would not record as they are."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchtrace.runtime.effects import memory

_GET_GRADIENT = vars(torch._C.TensorBase)["grad"].__get__
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
# Torch would read a tensor there as a number. That is how torch.optim applies a step size.
_MULTIPLIERS: dict[Any, str] = {
    **dict.fromkeys((Tensor.add_, Tensor.sub_, Tensor.add, Tensor.sub), "alpha"),
    **dict.fromkeys((Tensor.addcmul_, Tensor.addcdiv_), "value"),
}


class Functions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.gradients_read: dict[Tensor, None] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}

    def restore_gradients(self) -> bool:
        """Returns whether the step had replaced any."""
        replaced = [tensor for tensor, grad in self._gradients.items() if tensor.grad is not grad]
        for tensor in replaced:
            tensor.grad = self._gradients[tensor]
        return bool(replaced)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        for tensor in filter(_is_real_weight, tree_leaves(args)):
            self._gradients.setdefault(tensor, tensor.grad)
        if function == _GET_GRADIENT and _is_real_weight(args[0]):
            self.gradients_read[args[0]] = None
        if function == _SET_DATA:
            # ``weight.data -= change`` works in place, and then assigns the same memory.
            if memory(args[0].detach()) != memory(args[1].detach()):
                raise RuntimeError("it assigns to a tensor's .data, instead of changing it in place")
            return None
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"it reads the value of a tensor, with {function.__name__}")
        if function in (torch.tensor, torch.as_tensor) and args and _is_list_of_tensors(args[0]):
            return _stacked(args[0]).to(kwargs.get("device"), kwargs.get("dtype"))
        keyword = _MULTIPLIERS.get(function)
        if keyword and isinstance(kwargs.get(keyword), Tensor):
            args = (args[0], args[1] * kwargs.pop(keyword), *args[2:])
        return function(*args, **kwargs)


def _is_real_weight(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and not isinstance(value, FakeTensor)
        and value.requires_grad
        and value.is_leaf
    )


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(torch.is_tensor, tree_leaves(value)))


def _stacked(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stacked(item) for item in value])
    return value.detach().reshape(()) if isinstance(value, Tensor) else torch.tensor(value)
