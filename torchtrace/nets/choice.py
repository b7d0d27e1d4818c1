"""The options that choose a network, and building it."""

import inspect
import math
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, ConfigDict
from pydantic import Field as Option
from torch import nn

from torchtrace._nest import leaves, map_leaves
from torchtrace.errors import UsageError
from torchtrace.nets import bodies
from torchtrace.nets.features import Flat, OneHot, Tiles
from torchtrace.nets.images import ImageFeatures
from torchtrace.nets.normalization import Preprocessor
from torchtrace.options import Count, Options, Real, find_class, takes, without_effect
from torchtrace.spaces import Field, Task

_MOST_WEIGHTS = 10**9


class Net(Options):
    """With ``_target_``, keys other than these go to that class's constructor."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["auto", "mlp", "conv", "linear", "tiles"] = "auto"
    target: str | None = Option(default=None, alias="_target_")
    hidden: Annotated[
        list[Count] | None, BeforeValidator(lambda v: [v] if isinstance(v, int | float) else v)
    ] = None
    layer_norm: bool = True
    sparsity: Annotated[Real, Option(ge=0, lt=1)] = 0.0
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
            keys += ["kind"] if self.kind != "auto" else []
            return dict.fromkeys([*keys, "layer_norm", "sparsity", *tiling], f"net._target_={self.target}")
        return (
            without_effect(task and self._is_table(task), "a table (set net=mlp)", "layer_norm", "sparsity")
            | without_effect(self.is_linear, f"net={self.kind}", "hidden", "layer_norm", "sparsity")
            | without_effect(self.kind != "tiles", f"net={self.kind}", *tiling)
            | dict.fromkeys(extra, f"net={self.kind}")
        )

    @property
    def is_linear(self) -> bool:
        return self.kind in ("linear", "tiles")

    @property
    def widths(self) -> list[int]:
        return [64, 64] if self.hidden is None else self.hidden

    def build(self, task: Task, outputs: int) -> nn.Module:
        """On the CPU, with weights drawn from torch's global generator."""
        self._check_size(sum(a * b for a, b in pairwise(self.widths)))
        if self.target is not None:
            return _checked(self._own_network(self.target, task, outputs), task, outputs)
        fields = leaves(task.observation)
        if self.kind == "conv" and not any(field.is_image for field in fields):
            raise UsageError("net: conv needs an image among the observations; use net=mlp")
        self._check_size(sum(float((f.high - f.low.astype(float)).sum()) for f in fields if f.categorical))
        encoder = bodies.Encoder([self._features(field) for field in fields])
        widths = [] if self.is_linear or self._is_table(task) else self.widths
        self._check_size(sum(map(math.prod, pairwise([encoder.size, *widths, outputs]))))
        if self.is_linear or self._is_table(task):
            return bodies.linear(encoder, outputs)
        network = bodies.mlp(encoder, widths, outputs, layer_norm=self.layer_norm)
        if self.sparsity:
            bodies.sparsify(network, self.sparsity)
        return network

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
        if self.kind in ("auto", "conv") and field.is_image:
            return ImageFeatures(field, layer_norm=self.layer_norm)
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
        kwargs = {key: value for key, value in offered.items() if key in inspect.signature(cls).parameters}
        try:
            return cls(**kwargs | {k: v for k, v in (self.model_extra or {}).items() if takes(cls, k)})
        except TypeError as error:
            raise UsageError(f"net._target_: {error}") from error


@torch.no_grad()
def _checked(network: nn.Module, task: Task, outputs: int) -> nn.Module:
    """Try the network on a batch of two, which also gives lazy layers their weights."""
    raw = map_leaves(
        lambda f: torch.tensor(np.stack([np.zeros_like(f.low).clip(f.low, f.high)] * 2)), task.observation
    )
    preprocess = Preprocessor(task.observation)
    try:
        shape = list(
            network.eval()(preprocess(preprocess.init(torch.device("cpu"), normalize=False), raw)).shape
        )
    except Exception as error:
        raise UsageError(f"net._target_: the network failed on a batch of observations: {error!r}") from error
    if shape != [2, outputs]:
        raise UsageError(
            f"net._target_: for a batch of 2 the network must return [2, {outputs}], not {shape}"
        )
    return network
