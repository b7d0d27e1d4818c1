"""A step rule and its traces, as part of an agent's state."""

import inspect
import math
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from torchtrace import optim
from torchtrace._arrays import check_memory
from torchtrace._checks import Scalar
from torchtrace.agents.parts.optimizer import StepSize, construct
from torchtrace.errors import UsageError
from torchtrace.nets.network import Network, Weights
from torchtrace.optim import TraceOptimizer, functional
from torchtrace.optim.functional import TraceState
from torchtrace.optim.rule import PER_GROUP, Flag, Transition
from torchtrace.options import Fraction, find_class, is_path

_RULES: dict[str, type[TraceOptimizer]] = {
    "normalized": optim.NormalizedTDLambda,
    "td_lambda": optim.TDLambda,
    "streamx": optim.StreamX,
    "obgd": optim.ObGD,
    "intentional": optim.Intentional,
}


def weighted(*terms: tuple[Tensor, Weights], decays: bool = False) -> Weights:
    """Σ factor · vector, for traces of your own. A factor is ``[num_envs]``, and a vector is as the first.

    Later vectors may also be weights, which all environments share. Give ``decays`` for a trace.
    """

    def total(key: str) -> Tensor:
        shape = (-1, *[1] * (terms[0][1][key].ndim - 1)) if len(terms[0][0]) > 1 else ()
        parts = [factor.reshape(shape) * vector[key] for factor, vector in terms]
        result = sum(parts[1:], parts[0])
        # A decaying float would stick at a denormal, which is slow on some CPUs.
        return result.hardshrink(torch.finfo(result.dtype).tiny) if decays else result

    return {key: total(key) for key in terms[0][1]}


class RuleChoice(StepSize):
    default_optimizer: ClassVar[str] = "normalized"

    @staticmethod
    def find_optimizer(name: str) -> type[TraceOptimizer]:
        if not is_path(name):
            if name not in _RULES:
                raise UsageError(
                    f"optimizer: this algo needs a step rule: {', '.join(_RULES)}, or module.Class"
                )
            return _RULES[name]
        kind = find_class("optimizer", name, TraceOptimizer)
        if inspect.unwrap(kind.step) is not inspect.unwrap(TraceOptimizer.step):
            raise UsageError(f"optimizer: {name} overrides step(), but training uses only its rule()")
        return kind


class TraceOptions(RuleChoice):
    lam: Fraction = 0.8
    trace: Literal["accumulating", "dutch", "replacing"] = "accumulating"


class Traces:
    """Moves a network's weights by the rule that ``optimizer=`` chooses, with a trace for each environment.

    Args:
        changes: options that differ from the run's, for this network.
    """

    def __init__(self, network: Network, options: Any, **changes: Any) -> None:
        if not isinstance(options, RuleChoice):
            raise UsageError("algo: Traces needs an agent whose Options inherit TraceOptions")
        kind = options.find_optimizer(options.optimizer.name)
        streams = changes.pop("streams", options.num_envs)
        self._keys, self._streams = network.trainable, (streams,) if streams > 1 else ()
        trace = changes.pop("trace") if "trace" in changes else getattr(options, "trace", "accumulating")
        if trace not in kind.trace_kinds:
            raise UsageError(
                f"trace: optimizer={options.optimizer.name} takes {' or '.join(kind.trace_kinds)}"
            )
        kwargs, weight = options.optimizer.kwargs | changes, torch.zeros(1, requires_grad=True)
        offered = dict(lr=options.lr, gamma=options.gamma, lam=getattr(options, "lam", 0.0), trace=trace)
        # Its constructor checks the options, and may derive others from them.
        optimizer = construct(kind, [weight], kwargs, **offered, distributed=False)
        if optimizer.defaults["trace"] != trace:
            raise UsageError(
                f"trace: optimizer={options.optimizer.name} has its own, {optimizer.defaults['trace']}"
            )
        self._rule = optimizer.definition()
        self._fixed = {key: value for key, value in optimizer.defaults.items() if key not in PER_GROUP}
        self._varying = [key for key, value in kwargs.items() if self._fixed.get(key, object()) == value]

    def init(self, weights: Weights) -> TraceState:
        tensors = [weights[key] for key in self._keys]
        size = sum(tensor.nbytes for tensor in tensors) * math.prod(self._streams)
        needed = size * (len(self._rule.weight_state) + 1)  # the gradients take as much again
        check_memory("the traces", needed, "lower num_envs or net.hidden", tensors[0].device)
        return functional.initial_state(self._rule, tensors, self._streams)

    def step(
        self,
        weights: Weights,
        traces: TraceState,
        grads: Weights,
        numbers: Any,
        *,
        td_error: Tensor,
        done: Flag,
        active: Flag,
        carry: Scalar = 1.0,
        value: Tensor | None = None,
        next_value: Tensor | None = None,
        **changes: Any,
    ) -> tuple[Weights, TraceState]:
        """The arguments are those of ``TraceOptimizer.step``, each with a row for each environment."""
        if self._fixed["trace"] == "dutch" and (value is None or next_value is None):
            raise UsageError(
                "trace: Dutch traces need value= and next_value=, which this agent does not give"
            )
        if next_value is not None and isinstance(done, Tensor):
            next_value = next_value.masked_fill(done, 0)
        if isinstance(active, Tensor):  # an episode may have been broken off, with no step that ends it
            done = ~active | done
        if td_error.numel() != math.prod(self._streams):
            raise ValueError(
                f"td_error must have one entry for each environment, not shape {list(td_error.shape)}"
            )
        fields = (td_error, *(td_error if v is None else v for v in (value, next_value)), carry, done, active)
        transition = Transition._make(
            v.reshape(self._streams) if isinstance(v, Tensor) else v for v in fields
        )
        given = numbers.optimizer.kwargs | changes
        options = self._fixed | {"gamma": numbers.gamma, "lam": getattr(numbers, "lam", 0.0)}
        options |= {"lr": numbers.current["learning_rate"]}
        options |= {key: given[key] for key in (*self._varying, *PER_GROUP) if key in given}
        dtype = traces["trace"][0].dtype
        moves, traces = functional.apply_rule(
            self._rule,
            traces,
            [grads[key].to(dtype) for key in self._keys],
            transition,
            [options] * len(self._keys),
            streams=bool(self._streams),
        )
        moved = {key: weights[key] + move for key, move in zip(self._keys, moves, strict=True)}
        return weights | moved, traces

    def norm(self, traces: TraceState) -> float:
        """The trace's Euclidean norm, averaged over the environments."""
        return float(functional.trace_norm(traces, self._streams).mean())
