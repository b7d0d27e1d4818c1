"""The base class that owns the traces: groups, streams, checks and saving."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from torchtrace import migrations
from torchtrace._checks import Scalar, as_count, check_positive, check_range
from torchtrace.optim import functional
from torchtrace.optim.adapter import distributed, saving
from torchtrace.optim.adapter.layout import Layout
from torchtrace.optim.adapter.pending import PendingLoss
from torchtrace.optim.adapter.stepper import Stepper, store
from torchtrace.optim.maths import Value
from torchtrace.optim.rule import PER_GROUP, Rule, RuleOptions, RuleState, Step

CompileMode = bool | Literal["auto"]
Reduction = Literal["mean", "sum"]


class TraceOptimizer(torch.optim.Optimizer):
    """Keeps an eligibility trace for each parameter and moves the weights along it by the TD error.

    Either replace the loss::

        loss = optimizer.td_loss(q[action], target, done=terminated or truncated)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    or differentiate the value (for an actor, the log-probability) and pass δ::

        optimizer.zero_grad()
        value.backward()
        optimizer.step(td_error=target - value, done=terminated or truncated)

    A subclass supplies ``rule`` and names its state. Groups may have their own ``lr``, ``gamma`` and
    ``lam``; other options hold for the whole optimizer.

    Args:
        streams: keep this many traces over shared weights, one for each environment or prediction. The
            arguments of a step become ``[streams]``, and so may ``gamma`` and ``lam``.
        reduction: whether the update is the "mean" of the streams' updates, or their "sum".
        distributed: under ``torch.distributed``, start from rank 0's weights and average the ranks'
            updates, each from its own traces. Do not wrap the model in ``DistributedDataParallel``.
        compile: whether to run the rule on the CPU as one kernel, which takes about a second to build
            at the first step. "auto" does so for the built-in rules. A kernel runs the rule's Python
            once, so any number that changes must be an option or state. A rule that the kernel
            cannot take runs on tensors.
    """

    trace_kinds: ClassVar[tuple[str, ...]] = ("accumulating",)
    weight_state: ClassVar[tuple[str, ...]] = ("trace",)
    """The names of the state that has a number for each weight. All state starts at zero."""
    scalar_state: ClassVar[tuple[str, ...]] = ()
    episodic_state: ClassVar[tuple[str, ...]] = ("trace",)
    """The names, among those, of the state that ``done`` and ``reset_traces`` set back to zero."""
    actor_options: ClassVar[tuple[tuple[str, Any], ...]] = ()
    """The defaults that differ when ``algo=actor_critic`` uses the rule for its actor."""

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        streams: int | None = None,
        reduction: Reduction = "mean",
        distributed: bool = True,
        compile: CompileMode = "auto",
    ) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
        self.reduction, self.distributed, self.compile = reduction, distributed, compile
        self.streams = None if streams is None else as_count("streams", streams)
        super().__init__(params, {name: _plain(name, value) for name, value in defaults.items()})
        self._stepper = Stepper(self)
        # torch.distributed.checkpoint would otherwise try to make the state with a step of its own.
        params = [param for group in self.param_groups for param in group["params"] if param.requires_grad]
        if len({param.device for param in params}) == 1 and not any(map(is_lazy, params)):
            self._stepper.prepare()

    @staticmethod
    def rule(step: Step, state: RuleState, options: RuleOptions) -> Value:
        """Return the change in the weights for one stream, and rebind the attributes of ``state``.

        Per-weight quantities act as single vectors, under any torch function. Change nothing in place.
        """
        raise NotImplementedError

    def definition(self) -> Rule:
        """The rule with the names of its state, for ``torchtrace.optim.functional``."""
        is_dutch = self.param_groups[0]["trace"] == "dutch"
        scalars = (*self.scalar_state, "old_value") if is_dutch else self.scalar_state
        if any(
            isinstance(names, str) for names in (self.weight_state, self.scalar_state, self.episodic_state)
        ):
            raise TypeError(f"{type(self).__name__} must name its state in tuples, such as ('trace',)")
        if unknown := {"trace", *self.episodic_state} - {*self.weight_state, *scalars}:
            raise ValueError(
                f"{type(self).__name__} lacks {unknown.pop()!r} in its weight_state or scalar_state"
            )
        return Rule(
            self.rule, self.weight_state, scalars, tuple(dict.fromkeys(("trace", *self.episodic_state)))
        )

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """Torch's wrapper costs as much as a small step, so it runs only if a hook or profiler needs it."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "TraceOptimizer", *args: Any, **kwargs: Any) -> Any:
            is_watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (wrapped if is_watched else func)(self, *args, **kwargs)

        return step

    def td_loss(
        self,
        value: Tensor,
        target: Scalar,
        *,
        done: Any = False,
        carry: Any = 1.0,
        next_value: Any = None,
        active: Any = True,
    ) -> Tensor:
        """Return ½δ², and hold δ = ``target`` − ``value`` for the next plain ``step()``.

        Its ``backward()`` leaves the gradient of ``value`` in ``.grad``, which is what clipping and
        ``GradScaler`` then act on. It may be multiplied by a number, but not added to another loss.
        The other arguments are those of ``step``.
        """
        if not isinstance(value, Tensor) or (torch.is_grad_enabled() and not value.requires_grad):
            raise ValueError("value has no gradient: td_loss takes the prediction first, then its target")
        layout, reader = self._stepper.prepare(), self._stepper.reader
        number = reader.numbers("value", value)
        td_error = reader.numbers("target", target) - number
        transition = reader.read(td_error, number, next_value, carry, done, active)
        return PendingLoss(transition, value, layout.params, self.streams, self._stepper.hold).loss()

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        td_error: Any = None,
        done: Any = False,
        carry: Any = 1.0,
        value: Any = None,
        next_value: Any = None,
        grads: Mapping[Tensor, Tensor] | None = None,
        active: Any = True,
    ) -> Any:
        """Add the gradient to the trace and update the weights. Returns the closure's result.

        Args:
            td_error: δ, when ``.grad`` holds the gradient of the value (not negated).
            done: clear the trace after this update. Set it at time limits as well as terminations.
            carry: multiplies γλ on the trace carried into this step; 0 is Watkins's cut.
            value, next_value: needed by Dutch traces. ``next_value`` is the next step's ``value``
                under today's weights: never an expectation, and never a target network's.
            grads: gradients by parameter, in place of ``.grad``, as ``per_stream_grads`` gives them.
            active: false for a stream that took no step, such as one that a vector env is resetting.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        stepper = self._stepper
        layout = stepper.prepare()
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if stepper.pending is not None:
            described = any(given is not None for given in (td_error, value, next_value, grads))
            if described or done is not False or active is not True or not _is_one(carry):
                raise RuntimeError("after td_loss, call step() with no arguments: td_loss takes them")
            pending, stepper.pending = stepper.pending, None
            transition, grads = pending.transition, pending.grads(scaled=scale is not None)
        elif td_error is None:
            raise RuntimeError(
                "step() has no TD error. Either call optimizer.td_loss(value, target).backward() and then "
                "step(), or call value.backward() and then step(td_error=target - value)."
            )
        elif self.streams is not None and grads is None:
            raise RuntimeError(
                "with streams, .grad holds a sum over the streams, which no trace can use. Pass "
                "grads= from per_stream_grads(model, fn, *inputs), or use td_loss."
            )
        else:
            transition = stepper.reader.read(td_error, value, next_value, carry, done, active)
        if grads is not None:
            self._check_grads(layout, grads)
        stepper.update(layout, transition, grads, scale, overflow is not None and overflow > 0)
        return loss

    def reset_traces(self, mask: Any = None) -> None:
        """Clear the episodic state now: all of it, or that of the streams where ``mask`` is true."""
        layout = self._stepper.prepare()
        flags = self._stepper.reader.flags("mask", True if mask is None else mask)
        ended = torch.as_tensor(flags, device=layout.device)
        store(layout, functional.end_episodes(layout.rule, layout.state, ended))

    def trace_norm(self) -> Tensor:
        """The Euclidean norm of the trace; ``[streams]`` of them with streams."""
        layout = self._stepper.prepare()
        return functional.trace_norm(layout.state, layout.streams)

    def check_finite(self) -> None:
        """Raise ``FloatingPointError`` if a compiled or CUDA step has masked out a non-finite update."""
        self._stepper.check_finite(self._stepper.prepare())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = {**self.defaults, **{name: _plain(name, value) for name, value in param_group.items()}}
        self._check_options(options)
        for name in self.defaults.keys() - PER_GROUP:
            if self.param_groups and options[name] != self.param_groups[0][name]:
                raise ValueError(f"{name} must be the same in every group; only lr, gamma and lam may differ")
        param_group.update(options)
        super().add_param_group(param_group)
        if self.distributed and distributed.has_peers():
            distributed.copy_from_first_rank(self.param_groups[-1]["params"])

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "format": migrations.FORMAT, "rule": type(self).__name__}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = migrations.optimizer_state(state_dict)
        state = saving.checked_state(self, state_dict)
        # The base class would round the traces to each parameter's dtype.
        restore = self.register_load_state_dict_post_hook(lambda _: self.state.update(state), prepend=True)
        with restore:
            super().load_state_dict({**state_dict, "state": {}})
        self._stepper.pending = None
        self._stepper.prepare()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "streams": self.streams,
            "reduction": self.reduction,
            "distributed": self.distributed,
            "compile": self.compile,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("reduction", "mean")
        vars(self).setdefault("_stepper", Stepper(self))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Otherwise GradScaler would skip ``step`` on overflow, and a trace could outlive its episode.

        Lightning refuses to clip such an optimizer's gradients, so it is false for an unscaled loss.
        """
        pending = self._stepper.pending
        return pending is None or bool(pending.scale != 1)

    def _check_options(self, options: dict[str, Any]) -> None:
        if options["trace"] not in self.trace_kinds:
            kinds = " or ".join(map(repr, self.trace_kinds))
            raise ValueError(f"trace must be {kinds} for {type(self).__name__}, got {options['trace']!r}")
        for name in PER_GROUP:
            shape = options[name].shape if isinstance(options[name], Tensor) else ()
            if math.prod(shape) > 1 and (name == "lr" or shape != (self.streams,)):
                each = "" if name == "lr" else f", or one for each of streams={self.streams}"
                raise ValueError(f"{name} must be one number{each}; got shape {list(shape)}")
        # What else a user's own rule takes may be anything.
        for name in self.defaults.keys() & {"gamma", "lam", "beta", "beta_clip"}:
            check_range(name, options[name])
        for name in self.defaults.keys() & {"lr", "kappa", "clip"}:
            check_range(name, options[name], high=math.inf)
        if "eps" in self.defaults:
            check_positive("eps", options["eps"])

    def _check_grads(self, layout: Layout, grads: Mapping[Tensor, Tensor]) -> None:
        if not any(param in grads for param in layout.params):
            raise ValueError("grads holds none of this optimizer's parameters")
        for param in layout.params:
            if param in grads and grads[param].shape != (*layout.streams, *param.shape):
                raise ValueError(
                    f"a gradient of shape {list(grads[param].shape)} does not fit a parameter of shape "
                    f"{list(param.shape)} with streams={self.streams}"
                )


def _plain(name: str, value: Any) -> Any:
    """NumPy numbers would keep a checkpoint from loading with ``weights_only=True``."""
    if name in PER_GROUP and isinstance(value, list | tuple | np.ndarray):
        return torch.tensor(value, dtype=torch.float64)
    return value.item() if isinstance(value, np.generic) else value


def _is_one(value: Any) -> bool:
    return isinstance(value, int | float) and value == 1
