"""Machine code that holds on to its tensors, since passing a small step's would take half its time."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtrace.runtime.tracing import Graph, blank_like

# Inductor copies what it holds while it compiles. Beside a larger tensor's work, passing it costs nothing.
_LARGEST_HELD = 1 << 20

OPTIONS = {
    # The values are the caller's, and may change.
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "aot_inductor.package_constants_in_so": False,
}

# They are emptied later, since the garbage collector may run in the middle of tracing another step.
_ABANDONED: list[Any] = []


def is_held(tensor: Tensor) -> bool:
    return 0 < tensor.nbytes <= _LARGEST_HELD


class Holder(torch.nn.Module):
    """A graph with its small inputs as buffers."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.inner, self.count = graph.module, len(graph.inputs)
        for slot, tensor in enumerate(graph.inputs):
            if is_held(tensor):
                # Inductor works out shapes by doing some arithmetic for real, so a divisor must not be blank.
                self.register_buffer(f"held{slot}", blank_like(tensor).copy_(tensor.detach()))

    def forward(self, *passed: Tensor) -> Any:
        others = iter(passed)
        held = [getattr(self, f"held{slot}", None) for slot in range(self.count)]
        return self.inner(*[next(others) if tensor is None else tensor for tensor in held])


class StandingCode:
    """A compiled ``Holder``. It works on the tensors that it was last bound to."""

    def __init__(self, loader: Any, like: list[Tensor]) -> None:
        self._loader, self._addresses = loader, [0]
        slots = [int(name.removeprefix("held")) for name in loader.get_constant_fqns()]
        self._held: dict[int, Any] = {slot: like[slot].new_empty(0) for slot in slots}
        # Torch never lets go of what it is given, so it gets aliases, which are emptied in the end.
        weakref.finalize(self, _ABANDONED.extend, self._held.values())

    def bind(self, inputs: list[Tensor]) -> Callable[[], Any]:
        while _ABANDONED:
            _ABANDONED.pop().set_()
        if (addresses := list(map(Tensor.data_ptr, inputs))) != self._addresses:
            held = {f"held{slot}": alias.set_(inputs[slot].detach()) for slot, alias in self._held.items()}
            self._loader.load_constants(held, False, True, True)
            self._addresses = addresses
        return partial(self._loader.run, [tensor for tensor in inputs if not is_held(tensor)])
