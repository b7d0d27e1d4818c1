"""A gradient for each stream, at a cost that is linear in their number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.overrides import TorchFunctionMode


def per_stream_grads(
    model: nn.Module, fn: Callable[..., Any], *inputs: Any
) -> tuple[Any, dict[Tensor, Tensor]]:
    """Differentiate ``fn(model, *one_streams_inputs)`` separately for each row of ``inputs``.

    ``fn`` returns the stream's value (or log-probability), or a tuple that starts with it::

        values, grads = per_stream_grads(net, lambda net, obs, action: net(obs)[action], obs, actions)
        optimizer.step(td_error=targets - values, done=dones, grads=grads)

    Returns ``fn``'s results, stacked and without gradient, and ``[B, *shape]`` gradients by parameter.
    ``fn`` runs under ``torch.vmap``, so it may not read a tensor's value or update batch statistics.
    """
    caller = _Caller(model, fn)
    params = [param for param in caller.parameters() if param.requires_grad]
    positions = {param: index for index, param in enumerate(params)}
    # Torch's own handling of ties leaves the stand-ins behind in a module that is used twice.
    places = {
        name: positions[param]
        for prefix, module in caller.named_modules()
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        if param in positions
    }

    def one_stream(weights: list[Tensor], *row: Any) -> tuple[Tensor, Any]:
        result = functional_call(
            caller, {place: weights[index] for place, index in places.items()}, row, tie_weights=False
        )
        value = result[0] if isinstance(result, tuple) else result
        if value.numel() != 1:
            raise ValueError(
                f"fn sees one stream and must return one value, but gave shape {list(value.shape)}"
            )
        return value.sum(), result if isinstance(result, tuple) else value.reshape(())

    weights = [param.detach() for param in params]
    over_streams = vmap(grad(one_stream, has_aux=True), (None, *[0] * len(inputs)), randomness="different")
    with torch.no_grad():
        grads, outputs = over_streams(weights, *inputs)
    return outputs, dict(zip(params, grads, strict=True))


class _Caller(nn.Module):
    """Lets ``fn`` use any of the model's methods and parts while the weights are swapped."""

    def __init__(self, model: nn.Module, fn: Callable[..., Any]) -> None:
        super().__init__()
        # A model from torch.compile cannot run under vmap, but the one that it wraps can.
        self.model, self._call = getattr(model, "_orig_mod", model), lambda *row: fn(self.model, *row)

    def forward(self, *row: Any) -> Any:
        with _TensorIndices():
            return self._call(*row)


class _TensorIndices(TorchFunctionMode):
    """Makes ``q[action]`` work under vmap, where torch would read the index as a Python number."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            *leading, last = index or (None,)
            if isinstance(last, Tensor) and last.ndim == 0 and last.dtype != torch.bool:
                picked = table[(*leading, last[None])]
                if all(isinstance(part, int) for part in leading):
                    return picked[0]
                if len(leading) == 1 and leading[0] is ...:
                    return picked[..., 0]
        return function(*args, **(kwargs or {}))
