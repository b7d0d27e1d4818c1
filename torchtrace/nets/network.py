"""A module as a function of explicit weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.nets.memory import Recall, Recurrent, Restarts, has_memory, unroll

Weights = dict[str, Tensor]
"""The parameters and buffers of all an agent's networks, each under its network's name."""


class Network:
    """``network(weights, inputs)`` gives ``[batch, outputs]``, without gradient.

    A network with memory takes a ``Recall`` as its inputs.
    """

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module, self._uses_its_own = name, module.eval(), False
        self.has_memory = has_memory(module)
        keys: dict[Tensor, str] = {}
        for path, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and not path.endswith("_extra_state"):
                keys.setdefault(tensor, f"{name}.{path}")
        # Torch's own handling of ties leaves the stand-ins behind in a module that is used twice.
        self._places = {
            path: keys[tensor]
            for prefix, part in module.named_modules()
            for members in (part.named_parameters, part.named_buffers)
            for path, tensor in members(prefix, recurse=False, remove_duplicate=False)
            if tensor in keys
        }
        self._own = {key: tensor for tensor, key in keys.items()}
        self.trainable = [key for key, tensor in self._own.items() if tensor.requires_grad]
        self.buffers = {key for key, tensor in self._own.items() if not isinstance(tensor, nn.Parameter)}

    def init(self) -> Weights:
        return {key: tensor.detach().clone() for key, tensor in self._own.items()}

    def load(self, weights: Weights) -> None:
        for key, tensor in self._own.items():
            tensor.data = weights[key].to(tensor.device, copy=True)

    def adopt(self, weights: Weights) -> Weights:
        """From now on, use these weights as the module's own, and no others."""
        self.load(weights)
        self._uses_its_own = True
        return self._own

    def extra_state(self) -> dict[str, Any]:
        """What the module's ``get_extra_state`` gives."""
        entries = self.module.state_dict(prefix=f"{self.name}.")
        return {key: value for key, value in entries.items() if key.endswith("_extra_state")}

    def load_extra_state(self, entries: dict[str, Any]) -> None:
        prefix = f"{self.name}."
        own = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
        self.module.load_state_dict(own, strict=False)

    def __call__(self, weights: Weights, inputs: Nest) -> Tensor:
        if self.has_memory:
            return self.advance(weights, inputs.obs, inputs.memory[self.name])[0]
        return self._forward(weights, inputs.obs if isinstance(inputs, Recall) else inputs)

    def advance(self, weights: Weights, obs: Nest, memory: Nest) -> tuple[Tensor, Nest]:
        """The outputs and the next memory."""
        return self._forward(weights, obs, memory=memory)

    def unroll(
        self, weights: Weights, obs: Nest, memory: Nest, restarts: Restarts | None = None
    ) -> tuple[Tensor, Nest]:
        """``advance`` over sequences, ``[B, T, ...]``."""
        if isinstance(self.module, Recurrent):
            return self._forward(weights, obs, memory=memory, restarts=restarts or Restarts())
        return unroll(partial(self.advance, weights), obs, memory, restarts or Restarts())

    def _forward(self, weights: Weights, obs: Nest, **others: Any) -> Any:
        if self._uses_its_own:
            return self.module(obs, **others)
        given = {
            path: weights[k].detach() if k in self.buffers else weights[k] for path, k in self._places.items()
        }
        after = dict(given)
        outputs = functional_call(self.module, after, (obs,), others, tie_weights=False)
        for path in (path for path in given if after[path] is not given[path]):
            if torch.compiler.is_compiling():
                raise RuntimeError(
                    f"the network assigns to its buffer {path}, instead of changing it in place"
                )
            weights[self._places[path]].data = after[path].detach().clone()
        return outputs

    def gradients(
        self, weights: Weights, inputs: Nest, objective: Callable[..., Tensor] = torch.clone, *others: Any
    ) -> tuple[Tensor, Weights]:
        """Each environment's ``objective(outputs, *others)``, ``[num_envs]``, and its gradient.

        The objective sees a batch of one, and gives one number. The default is the only output.
        """

        def one_stream(trainable: Weights, inputs: Nest, *others: Any) -> tuple[Tensor, Tensor]:
            value = objective(self(weights | trainable, inputs), *others)
            if value.numel() != 1:
                raise ValueError(
                    f"the objective must give one number for one environment, not {list(value.shape)}"
                )
            return value.reshape(()), value.reshape(())

        if len(leaves(inputs)[0]) == 1:
            value, grads = self._differentiate(
                weights, lambda trainable: one_stream(trainable, inputs, *others)
            )
            return value.unsqueeze(0), grads
        rows = map_leaves(lambda leaf: leaf.unsqueeze(1), (inputs, *others))
        axes = map_leaves(lambda leaf: 0, rows)
        over_streams = vmap(grad(one_stream, has_aux=True), (None, *axes), randomness="different")
        grads, values = over_streams({key: weights[key] for key in self.trainable}, *rows)
        return values, grads

    def loss_gradients(
        self, weights: Weights, inputs: Nest, loss: Callable[[Tensor], Tensor], **sequences: Any
    ) -> tuple[Tensor, Weights]:
        """The outputs for a batch, in training mode, and the gradient of ``loss(outputs)``.

        With ``memory=``, and perhaps ``restarts=``, the batch is of sequences, as for ``unroll``.
        """

        def function(trainable: Weights) -> tuple[Tensor, Tensor]:
            given = weights | trainable
            outputs = self.unroll(given, inputs, **sequences)[0] if sequences else self(given, inputs)
            return loss(outputs), outputs

        self.module.train()
        try:
            return self._differentiate(weights, function)
        finally:
            self.module.eval()

    def _differentiate(
        self, weights: Weights, function: Callable[[Weights], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Weights]:
        """Plain autograd, which unlike ``torch.func`` lets a module change its buffers."""
        trainable = {key: weights[key].detach().requires_grad_() for key in self.trainable}
        number, result = function(trainable)
        for key, tensor in () if torch.compiler.is_compiling() else trainable.items():
            if tensor.data_ptr() != weights[key].data_ptr():  # the module has assigned to its .data
                weights[key].data = tensor.data
        grads = torch.autograd.grad(number, list(trainable.values()), materialize_grads=True)
        return result.detach(), {
            key: g.to_dense() if g.is_sparse else g for key, g in zip(trainable, grads, strict=True)
        }
