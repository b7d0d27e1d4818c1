"""The options that trace rules and torch's optimizers share."""

import inspect
from typing import Any, ClassVar

import torch
from pydantic import ConfigDict, model_validator

from torchtrace.agents.base import AgentOptions
from torchtrace.errors import UsageError
from torchtrace.options import Fraction, Options, Positive, Schedule, takes, with_defaults
from torchtrace.spaces import Task

_SET_ELSEWHERE = {"lr": "lr", "gamma": "gamma", "lam": "lam", "trace": "trace", "streams": "num_envs"}
_PLUMBING = ("compile", "distributed", "foreach", "fused", "capturable", "differentiable", "maximize")


class Optimizer(Options):
    """Keys other than ``name`` go to the optimizer's constructor."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.model_extra or {}


class StepSize(AgentOptions):
    default_optimizer: ClassVar[str]

    optimizer: Optimizer
    lr: Positive
    lr_final: Fraction = 0.0

    @staticmethod
    def find_optimizer(name: str) -> type[torch.optim.Optimizer]:
        raise NotImplementedError

    @model_validator(mode="before")
    @classmethod
    def _take_defaults_from_the_optimizer(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = values.get("optimizer", {})
        if not isinstance(given, dict):
            return values
        name = str(given.get("name", cls.default_optimizer))
        kind = cls.find_optimizer(name)
        for key in given.keys() & _SET_ELSEWHERE.keys():
            raise UsageError(f"optimizer.{key}: set {_SET_ELSEWHERE[key]}= instead")
        kwargs = with_defaults(kind, given, skip=(*_SET_ELSEWHERE, *_PLUMBING))
        lr = with_defaults(kind, {}, skip=()).get("lr") if cls.model_fields["lr"].is_required() else None
        return ({} if lr is None else {"lr": lr}) | values | {"optimizer": {"name": name} | kwargs}

    def schedules(self) -> dict[str, Schedule]:
        step_size = Schedule(self.lr, self.lr * self.lr_final, rewinds=True)
        return super().schedules() | {"learning_rate": step_size}

    def unused(self, task: Task | None) -> dict[str, str]:
        return super().unused(task) | self._not_taken("optimizer", self.optimizer.kwargs)

    def _not_taken(self, section: str, kwargs: dict[str, Any]) -> dict[str, str]:
        kind, cause = self.find_optimizer(self.optimizer.name), f"optimizer={self.optimizer.name}"
        return {f"{section}.{key}": cause for key in kwargs if not _takes(kind, key)}


def _takes(kind: type[Any], key: str) -> bool:
    """A constructor's ``**settings`` go on to its base classes."""
    for base in (base for base in kind.__mro__ if "__init__" in vars(base) and base is not object):
        if key in inspect.signature(base).parameters:
            return True
        if not takes(base, key):
            return False
    return False


def construct(kind: type[Any], params: list[torch.Tensor], kwargs: dict[str, Any], **offered: Any) -> Any:
    """Give the class whichever of the offered arguments it names."""
    named = inspect.signature(kind).parameters
    try:
        return kind(params, **{key: value for key, value in offered.items() if key in named} | kwargs)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer: {error}") from error
