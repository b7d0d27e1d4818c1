"""The options that choose a network, and building it."""

import inspect
import math
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, ConfigDict, PlainSerializer, WrapValidator
from pydantic import Field as Option
from torch import nn

from torchtrace._nest import leaves, map_leaves
from torchtrace.errors import UsageError
from torchtrace.nets import bodies
from torchtrace.nets.features import Flat, OneHot, Tiles
from torchtrace.nets.images import ImageFeatures
from torchtrace.nets.memory import GRU, Recurrent, has_memory
from torchtrace.nets.normalization import Preprocessor
from torchtrace.nets.rtu import RTU
from torchtrace.options import Count, Options, Real, find_class, takes, without_effect
from torchtrace.spaces import Field, Task

_MOST_WEIGHTS = 10**9
_WITH_FILTERS = ("auto", "conv", "rtu", "gru")
_OF_CELLS, _OF_LINEAR = ("units", "longest"), ("bias", "start")
# A class of the user's may have an argument of the same name as one of those, with another meaning.
_OR_THE_USERS = (
    WrapValidator(lambda value, check, info: value if info.data.get("target") else check(value)),
    PlainSerializer(lambda value: value),
)


class Net(Options):
    """With ``_target_``, keys other than these go to that class's constructor."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["auto", "mlp", "conv", "linear", "tiles", "rtu", "gru"] = "auto"
    target: str | None = Option(default=None, alias="_target_")
    hidden: Annotated[
        list[Count] | None, BeforeValidator(lambda v: [v] if isinstance(v, int | float) else v)
    ] = None
    layer_norm: bool = True
    pixel_norm: bool = False
    sparsity: Annotated[Real, Option(ge=0, lt=1)] = 0.0
    units: Annotated[Count, *_OR_THE_USERS] = 32
    longest: Annotated[Real, Option(ge=1), *_OR_THE_USERS] = 300.0
    bias: Annotated[bool | None, *_OR_THE_USERS] = None
    start: Annotated[list[Real] | None, *_OR_THE_USERS] = None
    tilings: Count = 8
    tiles: Count = 8
    low: list[Real] | None = None
    high: list[Real] | None = None

    def unused(self, task: Task | None) -> dict[str, str]:
        extra, tiling = list(self.model_extra or ()), ("tilings", "tiles", "low", "high")
        if self.target is not None:
            own = task and self._own_class(self.target)
            keys = [key for key in extra if own and not takes(own, key)]
            keys += ["hidden"] if own and "hidden" not in inspect.signature(own).parameters else []
            keys += [
                key
                for key in (*_OF_CELLS, *_OF_LINEAR)
                if key not in self.model_fields_set or (own and not takes(own, key))
            ]
            keys += ["kind"] if self.kind != "auto" else []
            return dict.fromkeys(
                [*keys, "layer_norm", "pixel_norm", "sparsity", *tiling], f"net._target_={self.target}"
            )
        return (
            without_effect(task and self._is_table(task), "a table (set net=mlp)", "layer_norm", "sparsity")
            | without_effect(self.is_linear, f"net={self.kind}", "hidden", "layer_norm", "sparsity")
            | without_effect(not self.layer_norm, "net.layer_norm=false", "pixel_norm")
            | without_effect(self.kind not in _WITH_FILTERS, f"net={self.kind}", "pixel_norm")
            | without_effect(task and not _has_image(task), "no image to observe", "pixel_norm")
            | without_effect(self.kind != "tiles", f"net={self.kind}", *tiling)
            | without_effect(self.kind not in ("rtu", "gru"), f"net={self.kind}", *_OF_CELLS)
            | without_effect(not self.is_linear, f"net={self.kind}", *_OF_LINEAR)
            | dict.fromkeys(extra, f"net={self.kind}")
        )

    @property
    def is_linear(self) -> bool:
        return self.kind in ("linear", "tiles")

    @property
    def has_memory(self) -> bool:
        return (
            self.kind in ("rtu", "gru") if self.target is None else has_memory(self._own_class(self.target))
        )

    @property
    def widths(self) -> list[int]:
        return [64, 64] if self.hidden is None else self.hidden

    def build(self, task: Task, outputs: int, *, for_sequences: bool = False) -> nn.Module:
        """On the CPU, with weights drawn from torch's global generator."""
        self._check_size(sum(a * b for a, b in pairwise(self.widths)))
        if self.target is not None:
            return _checked(self._own_network(self.target, task, outputs), task, outputs)
        fields = leaves(task.observation)
        if self.kind == "conv" and not _has_image(task):
            raise UsageError("net: conv needs an image among the observations; use net=mlp")
        self._check_size(sum(float((f.high - f.low.astype(float)).sum()) for f in fields if f.categorical))
        encoder = bodies.Encoder([self._features(field) for field in fields])
        widths = [] if self.is_linear or self._is_table(task) else self.widths
        self._check_size(sum(map(math.prod, pairwise([encoder.size, *widths, outputs]))))
        if self.is_linear or self._is_table(task):
            if self.start is not None and len(self.start) != encoder.size:
                raise UsageError(f"net.start: needs a weight for each of {encoder.size} features")
            return bodies.linear(encoder, outputs, self.bias, self.start)
        cell = self._cell(encoder.size, for_sequences)
        layers = bodies.dense(
            [encoder.size + (cell.size if cell else 0), *widths, outputs], layer_norm=self.layer_norm
        )
        network = nn.Sequential(*layers) if cell else nn.Sequential(encoder, *layers)
        if self.sparsity:
            bodies.sparsify(network, self.sparsity)
        return Recurrent(encoder, cell, network) if cell else network

    def _cell(self, inputs: int, for_sequences: bool) -> RTU | GRU | None:
        if not self.has_memory:
            return None
        self._check_size(3 * self.units * (inputs + self.units * (self.kind == "gru")))
        if self.kind == "gru":
            return GRU(inputs, self.units, self.longest)
        return RTU(inputs, self.units, longest=self.longest, carries_gradients=not for_sequences)

    def _is_table(self, task: Task) -> bool:
        """Separate states share nothing that hidden layers could generalise from."""
        field = task.observation
        is_one_state = isinstance(field, Field) and field.categorical and not field.shape
        return self.kind == "auto" and self.hidden is None and is_one_state

    def _check_size(self, weights: float) -> None:
        if weights > _MOST_WEIGHTS:
            raise UsageError(
                f"net: it would have {weights:.2g} weights, over the limit of {_MOST_WEIGHTS:.0e}"
            )

    def _features(self, field: Field) -> nn.Module:
        if field.categorical:
            return OneHot(field)
        if self.kind in _WITH_FILTERS and field.is_image:
            return ImageFeatures(field, layer_norm=self.layer_norm, pixel_norm=self.pixel_norm)
        if self.kind != "tiles":
            return Flat(field)
        try:
            low = field.low if self.low is None else np.reshape(self.low, field.shape)
            high = field.high if self.high is None else np.reshape(self.high, field.shape)
            unit = 255 if field.is_pixels else 1  # as the preprocessor scales them
            return Tiles(Field(low / unit, high / unit), self.tilings, self.tiles)
        except ValueError as error:
            raise UsageError(f"net: {error}; see net.low, net.high and net.tiles") from error

    def _own_class(self, path: str) -> type[nn.Module]:
        return find_class("net._target_", path, nn.Module)

    def _own_network(self, path: str, task: Task, outputs: int) -> nn.Module:
        """Give the user's class whichever of the offered arguments its constructor names."""
        cls = self._own_class(path)
        offered: dict[str, Any] = {**task.spaces, "outputs": outputs, "hidden": self.widths}
        offered |= {
            key: getattr(self, key) for key in (*_OF_CELLS, *_OF_LINEAR) if key in self.model_fields_set
        }
        kwargs = {key: value for key, value in offered.items() if key in inspect.signature(cls).parameters}
        try:
            return cls(**kwargs | {k: v for k, v in (self.model_extra or {}).items() if takes(cls, k)})
        except TypeError as error:
            raise UsageError(f"net._target_: {error}") from error


def _has_image(task: Task) -> bool:
    return any(field.is_image for field in leaves(task.observation))


@torch.no_grad()
def _checked(network: nn.Module, task: Task, outputs: int) -> nn.Module:
    """Try the network on a batch of two, which also gives lazy layers their weights."""
    raw = map_leaves(
        lambda f: torch.tensor(np.stack([np.zeros_like(f.low).clip(f.low, f.high)] * 2)), task.observation
    )
    preprocess = Preprocessor(task.observation)
    try:
        obs = preprocess(preprocess.init(torch.device("cpu"), normalize=False), raw)
        pair = network.eval()(obs, memory=None) if has_memory(network) else (network.eval()(obs), None)
        if isinstance(pair, torch.Tensor):
            raise TypeError("a forward that takes memory must return the outputs and the next memory")
        result, memory = pair
        shape, rows = list(result.shape), {leaf.shape[:1] for leaf in leaves(memory)}
    except Exception as error:
        raise UsageError(f"net._target_: the network failed on a batch of observations: {error!r}") from error
    if shape != [2, outputs]:
        raise UsageError(
            f"net._target_: for a batch of 2 the network must return [2, {outputs}], not {shape}"
        )
    if has_memory(network) and rows != {(2,)}:
        raise UsageError("net._target_: each tensor of its memory must have the batch as its first axis")
    return network
