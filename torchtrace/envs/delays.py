"""Tasks of memory and of credit over long delays. The three chains are those of bsuite (Osband et al., 2020).

Their lengths are tensors, so that every rung of a ladder has the same compiled step.
"""

from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torch import Tensor

from torchtrace._checks import as_count
from torchtrace.draws import Random
from torchtrace.envs.classic import CartPole
from torchtrace.envs.tensor import TensorEnv

_PAYDAYS = (1, 3, 10, 30, 100)


def _coins(random: Random, *shape: int) -> Tensor:
    return torch.where(random.uniform(*shape) < 0.5, 1.0, 0.0)


class Umbrella(TensorEnv):
    """The first action takes an umbrella or not. The last reward is +1 if that matches the forecast, else −1.

    Every other reward is a fair ±1. The observation is the forecast, the umbrella, the share of the time
    that is left, and ``distractors`` random bits.
    """

    def __init__(self, length: int = 10, distractors: int = 20) -> None:
        self.length = torch.tensor(float(as_count("length", length)))
        self.distractors = distractors and as_count("distractors", distractors)
        self.observation_space = gym.spaces.Box(0, 1, (3 + self.distractors,))
        self.action_space = gym.spaces.Discrete(2)

    def initial_state(self, random: Random) -> tuple[Tensor, ...]:
        return _coins(random), _coins(random), torch.zeros(()), _coins(random, self.distractors)

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Any, Tensor, Tensor]:
        forecast, umbrella, time, _ = state
        umbrella, ends = torch.where(time == 0, action, umbrella), time + 1 == self.length
        wins = torch.where(ends, umbrella == forecast, _coins(random))
        return (forecast, umbrella, time + 1, _coins(random, self.distractors)), 2 * wins - 1, ends

    def observe(self, state: Any) -> Tensor:
        forecast, umbrella, time, bits = state
        return torch.cat([torch.stack([forecast, umbrella, 1 - time / self.length]), bits])

    def info(self, state: Any) -> dict[str, Tensor]:
        return {"wrong": state[0] != state[1]}


class DiscountingChain(TensorEnv):
    """The first of 100 steps picks a chain, which pays 1 at step 1, 3, 10, 30 or 100; ``best`` pays 1.1.

    The observation is the chain (−1 at first) and the share of the time that has passed.
    """

    def __init__(self, best: int = 4) -> None:
        self.paydays, self.prizes = torch.tensor(_PAYDAYS), torch.ones(len(_PAYDAYS), dtype=torch.float64)
        self.prizes[best] = 1.1
        self.observation_space = gym.spaces.Box(-1, len(_PAYDAYS) - 1, (2,))
        self.action_space = gym.spaces.Discrete(len(_PAYDAYS))

    def initial_state(self, random: Random) -> tuple[Tensor, Tensor]:
        return torch.full((), -1), torch.full((), 0)

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Any, Tensor, Tensor]:
        chain, time = torch.where(state[1] == 0, action, state[0]), state[1] + 1
        return (chain, time), self.prizes[chain] * (time == self.paydays[chain]), time == _PAYDAYS[-1]

    def observe(self, state: Any) -> Tensor:
        return torch.stack([state[0] / 1, state[1] / _PAYDAYS[-1]])


class MemoryChain(TensorEnv):
    """A bit is shown, as ±1, only at the start. The action ``length`` steps later must repeat it, for ±1.

    The observation is that bit or 0, and the share of the time that is left.
    """

    def __init__(self, length: int = 10) -> None:
        self.length = torch.tensor(float(as_count("length", length)))
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Discrete(2)

    def initial_state(self, random: Random) -> tuple[Tensor, Tensor]:
        return _coins(random), torch.zeros(())

    def transition(self, state: Any, action: Tensor, random: Random) -> tuple[Any, Tensor, Tensor]:
        (bit, time), ends = state, state[1] == self.length
        return (bit, time + 1), torch.where(ends, torch.where(action == bit, 1.0, -1.0), 0.0), ends

    def observe(self, state: Any) -> Tensor:
        bit, time = state
        return torch.stack([torch.where(time == 0, 2 * bit - 1, 0.0), 1 - time / self.length])


class PositionOnlyCartPole(CartPole):
    """CartPole with both velocities hidden."""

    def __init__(self) -> None:
        env: Any = CartPoleEnv()
        super().__init__(env)
        self.observation_space = gym.spaces.Box(
            env.observation_space.low[::2], env.observation_space.high[::2]
        )
        self.action_space = env.action_space

    def observe(self, state: Tensor) -> Tensor:
        return state[::2]
