"""Finds the tensor environment that is exactly the task that a Gymnasium environment poses."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from torchtrace.envs import classic
from torchtrace.envs.feedback import Feedback, FeedbackTwin
from torchtrace.envs.make import Env, OwnReturn, layers
from torchtrace.envs.table import Table
from torchtrace.envs.tensor import TensorEnv

_HARMLESS = (OwnReturn, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, gym.wrappers.TimeLimit)
# By the class's own name, since a subclass may change anything. With each twin, the settings it assumes.
_TWINS: dict[str, tuple[Callable[[Any], TensorEnv], dict[str, Any]]] = {
    "classic_control.cartpole.CartPoleEnv": (classic.CartPole, {"kinematics_integrator": "euler"}),
    "classic_control.acrobot.AcrobotEnv": (classic.Acrobot, {"book_or_nips": "book", "torque_noise_max": 0}),
    "classic_control.mountain_car.MountainCarEnv": (classic.MountainCar, {}),
    "classic_control.pendulum.PendulumEnv": (classic.Pendulum, {}),
    "toy_text.frozen_lake.FrozenLakeEnv": (Table, {}),
    "toy_text.cliffwalking.CliffWalkingEnv": (Table, {}),
    "toy_text.taxi.TaxiEnv": (Table, {"fickle_passenger": False}),
}


class NoTwinError(Exception):
    """Its message says why there is none."""


def find_twin(env: Env, *, trusts_tables: bool) -> TensorEnv:
    """With ``trusts_tables``, an unknown environment is taken to do what its table says."""
    if type(env) is Feedback:
        return FeedbackTwin(find_twin(env.env, trusts_tables=trusts_tables), env)
    *wrappers, inner = layers(env)
    kind = type(inner)
    if sum(type(wrapper) is gym.wrappers.TimeLimit for wrapper in wrappers) > 1:
        raise NoTwinError("it has two time limits")
    for wrapper in wrappers:
        if type(wrapper) not in _HARMLESS:
            raise NoTwinError("it has wrappers")
    if inner.render_mode == "human" or vars(inner).keys() & {"step", "reset"}:
        raise NoTwinError("it draws itself, or has a step or a reset of its own")
    if isinstance(inner, TensorEnv):
        if (kind.step, kind.reset) != (TensorEnv.step, TensorEnv.reset):
            raise NoTwinError(f"{kind.__name__} overrides step or reset")
        return inner
    if known := _TWINS.get(f"{kind.__module__}.{kind.__name__}".removeprefix("gymnasium.envs.")):
        twin, settings = known
        for name, value in settings.items():
            if getattr(inner, name, value) != value:
                raise NoTwinError(f"its {name} is not {value!r}")
        return twin(inner)
    if trusts_tables and hasattr(inner, "P") and hasattr(inner, "initial_state_distrib"):
        return Table(inner)
    raise NoTwinError(f"{kind.__name__} is not a TensorEnv, and has no P and initial_state_distrib")
