"""Mountain cliff, from De Asis et al. (2018)."""

import torch
from gymnasium.envs.classic_control import MountainCarEnv
from torch import Tensor

from torchtrace.draws import Random
from torchtrace.envs.classic import MountainCar


class MountainCliff(MountainCar, MountainCarEnv):
    """Mountain car without the wall on the left: going over costs 100, and restarts the car in the valley."""

    # Gymnasium's class gives the constants, the spaces and the picture.
    __init__ = MountainCarEnv.__init__

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, Tensor, Tensor]:
        state, reward, arrived = super().transition(state, action, random)
        fell = state[0] <= self.min_position
        return (
            torch.where(fell, self.initial_state(random), state),
            torch.where(fell, -100.0, reward),
            arrived,
        )
