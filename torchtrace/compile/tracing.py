"""Turns a step function into a graph whose inputs are all the tensors that it touches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.compile.passes import improve
from torchtrace.compile.rewrites import DECOMPOSITIONS

aten = torch.ops.aten


@dataclass
class Graph:
    module: torch.fx.GraphModule
    """Takes ``inputs`` and returns the leaves of the result as a list."""
    inputs: list[Tensor]
    result: Nest
    """The shape of the step's result, or None."""
    size: int
    """The bytes that all its operations' results would take if none were freed."""


def trace(step: Callable[[], Any], *, for_inductor: bool = True) -> Graph:
    """Record ``step`` on fake tensors, so that nothing it would change in place is changed."""
    results, stand_ins = [], _StandIns()

    def flat_step() -> list[Tensor]:
        with _TensorMultipliers(), stand_ins:
            result = step()
            # A result may be one of the real tensors, whose changes only its stand-in has seen.
            outputs = [] if result is None else [output.detach() for output in leaves(result)]
        results.append(None if result is None else map_leaves(lambda _: 0, result))
        return outputs

    # The flag makes torch's optimizers, and ours, leave out checks that read a tensor's value.
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        rewrites = DECOMPOSITIONS if for_inductor else None
        module = make_fx(flat_step, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)()
    finally:
        torch.compiler._is_compiling_flag = was_compiling
    if any(node.target is aten._local_scalar_dense.default for node in module.graph.nodes):
        raise RuntimeError("it reads the value of a tensor, as .item() does")
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes if node.op == "call_function"])
    size = sum(value.nbytes for value in values if isinstance(value, Tensor) and not value._is_view())
    if for_inductor:
        improve(module.graph)
    module, inputs = _lift_tensors(module)
    originals = {fake: real for real, fake in stand_ins.fakes.items()}
    inputs = [originals.get(tensor, tensor) for tensor in inputs]
    if any(isinstance(tensor, FakeTensor) for tensor in inputs):
        raise RuntimeError("it keeps a tensor between calls by assignment, instead of changing one in place")
    return Graph(module, inputs, results[0], size)


def _lift_tensors(module: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """Make inputs of the weights, state and hyperparameters, so that no value is compiled in."""
    graph = torch.fx.Graph()
    inputs: dict[Tensor, torch.fx.Node] = {}
    copies = {}
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = getattr(module, node.target)
        if tensor not in inputs:
            inputs[tensor] = graph.placeholder(f"input{len(inputs)}")
        copies[node] = inputs[tensor]
    graph.output(graph.graph_copy(module.graph, copies))
    for node in graph.nodes:
        node.meta.clear()
    return torch.fx.GraphModule({}, graph), list(inputs)


class _StandIns(TorchDispatchMode):
    """Swaps each real tensor for a fake one. Left alone, torch runs arithmetic on them for real."""

    def __init__(self) -> None:
        super().__init__()
        self.fakes: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not aten.lift_fresh.default:
            args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if tensor not in self.fakes:
            with disable_proxy_modes_tracing():
                self.fakes[tensor] = blank_like(tensor)
        return self.fakes[tensor]


def blank_like(tensor: Tensor) -> Tensor:
    """The same layout in storage of its own, even if ``tensor`` is a view."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class _TensorMultipliers(TorchFunctionMode):
    """Spells out ``alpha=`` and ``value=`` when they are tensors, which torch would read as numbers.

    That is how ``torch.optim`` applies a step size, and ours is a tensor so that a sweep compiles once.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        keyword = _MULTIPLIER_KEYWORDS.get(function)
        if keyword and isinstance(kwargs.get(keyword), Tensor):
            args = (args[0], args[1] * kwargs.pop(keyword), *args[2:])
        return function(*args, **kwargs)


_MULTIPLIER_KEYWORDS: dict[Any, str] = {
    Tensor.add_: "alpha",
    Tensor.addcmul_: "value",
    Tensor.addcdiv_: "value",
}
