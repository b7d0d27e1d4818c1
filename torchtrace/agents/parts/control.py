"""Acting on action values, and the method that backs them up, whichever view computes it."""

import functools
import inspect
from typing import Annotated, Any, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from torchtrace import returns
from torchtrace.agents.base import AgentOptions
from torchtrace.errors import UsageError
from torchtrace.options import (
    OR_INFINITE,
    Fraction,
    Options,
    Positive,
    Schedule,
    find,
    is_path,
    takes,
    with_defaults,
    without_effect,
)
from torchtrace.policies import EpsilonGreedy, Greedy, Policy, Softmax, probabilities, sample, select_action
from torchtrace.returns import Backup, Method, Trajectory
from torchtrace.returns.trajectory import MissingFieldError
from torchtrace.spaces import Task


class Epsilon(Options):
    start: Fraction = 1.0
    end: Fraction = 0.01
    fraction: Fraction = 0.2


class Exploration(AgentOptions):
    """ε-greedy behaviour."""

    epsilon: Epsilon = Epsilon()

    def schedules(self) -> dict[str, Schedule]:
        epsilon = Schedule(self.epsilon.start, self.epsilon.end, self.epsilon.fraction)
        return super().schedules() | {"epsilon": epsilon}

    def choose(self, q: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """In a step: an action for each row of ``q``, and its probability."""
        mu = EpsilonGreedy(self.current["epsilon"])(q, mask)
        action = sample(mu, self.random.exponential(*q.shape))
        return action, select_action(mu, action)


class Control(Exploration):
    """A method from ``torchtrace.returns`` or your own module, with its options and its target policy."""

    method: str
    method_kwargs: dict[str, Any] = {}  # noqa: RUF012
    horizon_growth: Positive | None = None
    sigma: Fraction = 0.5
    sigma_final: Fraction | None = None
    form: str = "control_variate"
    rho_max: Annotated[Positive | None, OR_INFINITE] = 2.0
    target_policy: Literal["behaviour", "greedy", "epsilon_greedy", "softmax"] = "behaviour"
    target_epsilon: Fraction = 0.05
    temperature: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _take_defaults_from_the_method(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values.get("method", cls.model_fields["method"].default)
        given = values.get("method_kwargs", {})
        if not isinstance(name, str) or not isinstance(given, dict):
            return values
        method = find_method(name)
        flat, own = _flat_options(method), with_defaults(method.coefficients, {}, skip=())
        for key in given.keys() & {*flat, "gamma", "lam", "n"}:
            raise UsageError(f"method_kwargs.{key}: set {key}= instead")
        kwargs = with_defaults(method.coefficients, given, skip=flat)
        return {key: own[key] for key in flat if key in own} | values | {"method_kwargs": kwargs}

    def schedules(self) -> dict[str, Schedule]:
        schedules = super().schedules()
        if self.horizon_growth is not None:
            schedules["gamma"] = Schedule(self.gamma**self.horizon_growth, self.gamma)
        if "sigma" in _flat_options(self.target_method):
            schedules["sigma"] = Schedule(
                self.sigma, self.sigma if self.sigma_final is None else self.sigma_final
            )
        return schedules

    def unused(self, task: Task | None) -> dict[str, str]:
        method, flat = self.target_method, _flat_options(self.target_method)
        keys = [key for key in ("sigma", "form", "rho_max") if key not in flat]
        keys += [f"method_kwargs.{key}" for key in self.method_kwargs if not takes(method.coefficients, key)]
        if "sigma" not in flat:
            keys.append("sigma_final")
        if not self.method_reads("next_pi"):
            keys += ["target_policy", "target_epsilon", "temperature"]
        policy = f"target_policy={self.target_policy}"
        return (
            super().unused(task)
            | without_effect(self.target_policy != "epsilon_greedy", policy, "target_epsilon")
            | without_effect(self.target_policy != "softmax", policy, "temperature")
            | dict.fromkeys(keys, f"method={self.method}")
        )

    @property
    def target_method(self) -> Method:
        return find_method(self.method)

    def method_reads(self, field: str) -> bool:
        """Tries the method on a trajectory that lacks the field."""
        ones, flag = torch.ones(1, 2), torch.tensor([False])
        fields: dict[str, Any] = dict(next_pi=ones / 2, next_action=flag.long(), next_mu=ones[:, 0] / 2)
        del fields[field]
        path = Trajectory(reward=ones[:, 0], terminated=flag, truncated=~flag, next_q=ones, **fields)
        try:
            self._backup(path, self.sigma)
        except MissingFieldError:
            return True
        except Exception as error:
            if isinstance(error, TypeError) and "required" in str(error):
                raise UsageError(f"method_kwargs: {error}") from error
            return True  # it may read the field directly, or need more actions; the run will tell
        return False

    @property
    def has_stored_ratios(self) -> bool:
        """Stored steps were greedy for an earlier network, so they need not cover even a greedy policy."""
        return False

    def check(self) -> None:
        super().check()
        if self.form not in ("control_variate", "sampled"):
            raise UsageError(f"form: Q(σ) takes control_variate or sampled; got {self.form!r}")
        policy = self.target_policy
        explores = policy == "softmax" or (policy == "epsilon_greedy" and self.target_epsilon > 0)
        if min(self.epsilon.start, self.epsilon.end) == 0 and (explores or self.has_stored_ratios):
            raise UsageError(
                "epsilon: the behaviour policy must cover the target policy, but at ε = 0 it never takes "
                "some actions that the target policy does; keep epsilon.start and epsilon.end above 0"
            )

    def target_probabilities(self, q: Tensor, mask: Tensor | None = None) -> Tensor:
        """In a step: the target policy."""
        policy: Policy = EpsilonGreedy(self.current["epsilon"])
        if self.target_policy == "greedy":
            policy = Greedy()
        elif self.target_policy == "epsilon_greedy":
            policy = EpsilonGreedy(self.target_epsilon)
        elif self.target_policy == "softmax":
            policy = Softmax(self.temperature)
        return probabilities(policy, q, mask)

    def backup(self, path: Trajectory) -> Backup:
        """In a step: the method's coefficients."""
        return self._backup(path, self.current.get("sigma"))

    def _backup(self, path: Trajectory, sigma: Any) -> Backup:
        method, flat = self.target_method, {"sigma": sigma, "form": self.form, "rho_max": self.rho_max}
        kwargs = {key: value for key, value in self.method_kwargs.items() if takes(method.coefficients, key)}
        return Backup(
            *method.coefficients(path, **kwargs, **{key: flat[key] for key in _flat_options(method)})
        )


def find_method(name: str) -> Method:
    method = find("method", name) if is_path(name) else getattr(returns, name, None)
    if not isinstance(method, Method):
        ours = ", ".join(key for key in returns.__all__ if isinstance(getattr(returns, key), Method))
        raise UsageError(
            f"method: {name!r} is not one of {ours}, nor a module.function that is marked @Method"
        )
    return method


@functools.cache
def _flat_options(method: Method) -> list[str]:
    """Its arguments that are set as ``sigma=``, and not as ``method_kwargs.sigma=``."""
    names = ("sigma", "form", "rho_max") if method is returns.q_sigma else ("sigma",)
    return [name for name in names if name in inspect.signature(method.coefficients).parameters]
