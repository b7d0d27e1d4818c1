"""What every agent has: a model, an inbox, schedules, averages, and state that can be saved."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchtrace._nest import Nest, leaves, map_leaves
from torchtrace.agents.inbox import Inbox
from torchtrace.agents.schedule import Schedule
from torchtrace.agents.tally import Tally
from torchtrace.compile import CompiledStep, StepMode
from torchtrace.networks import Model
from torchtrace.normalization import RewardScale
from torchtrace.optim import TraceOptimizer
from torchtrace.spaces import Task, TimeStep

# With more, a trace's update is quicker in one pass that stores nothing on the way.
_WEIGHTS_THAT_FIT_IN_CACHE = 1 << 16


@dataclass(frozen=True)
class Setup:
    """The parts that all agents take."""

    task: Task
    model: Model
    num_envs: int = 1
    reward_scale: RewardScale | None = None
    schedules: dict[str, Schedule] = field(default_factory=dict)
    seed: int = 0
    compile: StepMode = False


class Agent:
    """Give ``step`` each time step, final ones included, and apply the actions that it returns.

    The next call may overwrite that array.
    """

    def __init__(self, setup: Setup, *metrics: str) -> None:
        self.setup, self.model = setup, setup.model.eval()
        self.device = next(self.model.parameters()).device
        self.inbox = Inbox(setup.task, setup.num_envs, setup.seed, self.device)
        self.now = self.inbox.now
        self.tally = Tally(self.device, *metrics)
        self.steps = 0
        """Transitions so far, over all environments."""
        self._schedules = list(setup.schedules.values())
        self._functions: list[CompiledStep] = []
        self._parts: dict[str, Any] = {
            "model": self.model,
            "generator": self.inbox.generator,
        }
        self.keep(reward_scale=setup.reward_scale, tally=self.tally.sums)

    def step(self, timestep: TimeStep) -> NDArray[Any]:
        self.inbox.put(timestep)
        first = timestep.first
        self.steps += (not first) if isinstance(first, bool) else len(first) - int(np.count_nonzero(first))
        for schedule in self._schedules:
            schedule.move_to(self.steps)
        return self._respond()

    @property
    def compiled(self) -> bool:
        return all(function.compiled for function in self._functions)

    @property
    def compile_seconds(self) -> float:
        return sum(function.seconds for function in self._functions)

    def metrics(self) -> dict[str, float]:
        """Averages since the last call, and current values, by TensorBoard tag."""
        metrics = self.tally.drain()
        metrics |= {
            f"charts/{name}": float(schedule.value) for name, schedule in self.setup.schedules.items()
        }
        if self._trace_optimizers:
            metrics["traces/trace_norm"] = float(self._trace_optimizers[0].trace_norm().mean())
        return metrics

    def check_finite(self) -> None:
        """Raise ``FloatingPointError`` if learning has diverged."""
        for optimizer in self._trace_optimizers:
            optimizer.check_finite()
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise FloatingPointError("the weights are no longer finite")

    @torch.no_grad()
    def looks_finite(self) -> bool:
        """Whether the latest rewards, and the model's outputs for the latest observations, are finite."""
        try:
            return bool(self.now.reward.isfinite().all() and self.model(self.now.obs).isfinite().all())
        except Exception:  # a network that cannot run has not diverged
            return True

    def end_episodes(self) -> None:
        """End the open episodes as at a time limit. The next time step must be a first one."""
        for optimizer in self._trace_optimizers:
            optimizer.reset_traces()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, **{name: _state_of(part) for name, part in self._parts.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for name, part in self._parts.items():
            _restore(part, state[name])
        for schedule in self._schedules:
            schedule.move_to(self.steps)
        for function in self._functions:
            function.reset()

    def keep(self, **parts: Any) -> None:
        """Add to the saved state: tensors, arrays, nests of them, or things with a ``state_dict``."""
        self._parts |= {name: part for name, part in parts.items() if part is not None}

    def compile(self, step: Callable[..., Any]) -> CompiledStep:
        weights = sum(map(torch.numel, self.model.parameters()))
        is_one_trace = bool(self._trace_optimizers) and self.setup.num_envs == 1
        recompute = is_one_trace and weights > _WEIGHTS_THAT_FIT_IN_CACHE
        self._functions.append(CompiledStep(step, self.setup.compile, recompute=recompute))
        return self._functions[-1]

    @property
    def _trace_optimizers(self) -> list[TraceOptimizer]:
        return [part for part in self._parts.values() if isinstance(part, TraceOptimizer)]

    def _respond(self) -> NDArray[Any]:
        """Learn from the time step in the inbox, and choose the next actions."""
        raise NotImplementedError

    def _perceive(self) -> Nest:
        """Count the time step in the running statistics, and return the network's input."""
        if self.setup.reward_scale is not None:
            self.setup.reward_scale.update(self.now.reward, self.now.first)
        return self.model.preprocess(self.now.obs, learn=True)

    def _reward_unit(self) -> Tensor | float:
        return 1.0 if self.setup.reward_scale is None else self.setup.reward_scale()

    def _blank_input(self) -> Nest:
        return map_leaves(torch.zeros_like, self.model.preprocess(self.now.obs))


def overwrite(held: Nest, new: Nest) -> None:
    for target, source in zip(leaves(held), leaves(new), strict=True):
        target.copy_(source)


def _state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part.state_dict() if hasattr(part, "state_dict") else map_leaves(torch.as_tensor, part)


def _restore(part: Any, state: Any) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, torch.optim.Optimizer):
        # The groups must keep their own tensors, which the schedules write to.
        groups = [dict(group) for group in part.param_groups]
        part.load_state_dict(copy.deepcopy(state))
        for loaded, own in zip(part.param_groups, groups, strict=True):
            loaded.update(own)
    elif hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    else:
        overwrite(map_leaves(torch.as_tensor, part), state)
