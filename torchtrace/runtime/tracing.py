"""Turns a step function into a graph whose inputs are all the tensors that it touches."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torchtrace._arrays import FUSING, holding
from torchtrace._nest import Nest, leaves
from torchtrace.runtime.effects import memory, written
from torchtrace.runtime.functions import Functions
from torchtrace.runtime.passes import improve
from torchtrace.runtime.rewrites import DECOMPOSITIONS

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
    gradients_read: list[Tensor]
    """The tensors whose ``.grad`` it looked at."""
    written: list[int]
    """Which of the inputs it changes."""

    def is_like(self, other: "Graph") -> bool:
        """A constant that the step makes is a new input in each trace."""
        return self.module.code == other.module.code and all(
            ours is theirs or (ours.is_cpu and ours.shape == theirs.shape and ours.equal(theirs))
            for ours, theirs in zip(self.inputs, other.inputs, strict=True)
        )


def trace(step: Callable[[], Any], *, for_inductor: bool = True) -> Graph:
    """Record ``step`` on fake tensors, so that nothing it would change in place is changed."""
    results, stand_ins, functions = [], _StandIns(), Functions()

    def flat_step() -> list[Tensor]:
        with holding(FUSING, for_inductor), functions, stand_ins:
            result = step()
            # A result may be one of the real tensors, whose changes only its stand-in has seen.
            outputs = [output.detach() for output in leaves(result)]
        results.append(_shape_of(result))
        return outputs

    # The flag makes torch's optimizers, and ours, leave out checks that read a tensor's value.
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        rewrites = DECOMPOSITIONS if for_inductor else None
        module = make_fx(flat_step, rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)()
    except GuardOnDataDependentSymNode as error:
        advice = "use torch.where"
        raise RuntimeError(f"it branches on a tensor's value{_place(error)}; {advice}") from error
    finally:
        torch.compiler._is_compiling_flag = was_compiling
        assigned = functions.restore_gradients()
    if assigned:
        raise RuntimeError("it leaves a gradient in .grad: use torch.autograd.grad, or end with zero_grad()")
    if any(node.target is aten._local_scalar_dense.default for node in module.graph.nodes):
        raise RuntimeError("it reads the value of a tensor, as .item() does")
    made, given = (
        memory([node.meta.get("val") for node in module.graph.nodes if node.op == kind])
        for kind in ("call_function", "get_attr")
    )
    size = sum(storage.nbytes() for storage in made - given)
    targets = [
        target for node in module.graph.nodes for target in written(node.target, node.args, node.kwargs)
    ]
    changed = memory([target.meta.get("val") for target in targets if isinstance(target, torch.fx.Node)])
    if for_inductor:
        improve(module.graph)
    values = {
        getattr(module, node.target): node.meta.get("val") for node in module.graph.find_nodes(op="get_attr")
    }
    module, inputs = _lift_tensors(module)
    changed_slots = [slot for slot, tensor in enumerate(inputs) if memory(values[tensor]) & changed]
    originals = {fake: real for real, fake in stand_ins.fakes.items()}
    inputs = [originals.get(tensor, tensor) for tensor in inputs]
    if any(isinstance(tensor, FakeTensor) for tensor in inputs):
        raise RuntimeError("it keeps a tensor between calls by assignment, instead of changing one in place")
    return Graph(module, inputs, results[0], size, list(functions.gradients_read), changed_slots)


def _place(error: Exception) -> str:
    """The last line of the user's own code on the way to an error."""
    libraries = tuple(str(Path(file).parents[depth]) for file, depth in ((torch.__file__, 0), (__file__, 1)))
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries)
    ]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _shape_of(result: Nest) -> Nest:
    """Zeros for its leaves, with its dicts in their own order."""
    if isinstance(result, dict):
        return {key: _shape_of(value) for key, value in result.items()}
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_shape_of, result))
    return None if result is None else 0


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
