"""The windy gridworld of Sutton & Barto, Example 6.5."""

from collections.abc import Sequence

import gymnasium as gym
import torch
from torch import Tensor

from torchtrace._checks import check_range
from torchtrace.draws import Random
from torchtrace.envs.tensor import TensorEnv

ROWS, COLUMNS = 7, 10
START, GOAL = 3 * COLUMNS, 3 * COLUMNS + 7
WIND = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
NEIGHBOURS = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right)


class WindyGridworld(TensorEnv):
    """Move up, right, down or left while a wind blows upwards; each step costs 1 until the goal.

    With probability ``slip`` a step lands on one of the eight neighbouring cells instead, whatever
    the action and the wind. The observation is row · 10 + column.
    """

    def __init__(self, slip: float = 0.0) -> None:
        check_range("slip", slip)
        self.slip = slip
        self.blown, self.slipped = _arrivals(MOVES, WIND), _arrivals(NEIGHBOURS, [0] * COLUMNS)
        self.observation_space = gym.spaces.Discrete(ROWS * COLUMNS)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def initial_state(self, random: Random) -> Tensor:
        return torch.full((), START)

    def transition(self, state: Tensor, action: Tensor, random: Random) -> tuple[Tensor, float, Tensor]:
        cell = self.blown[state, action]
        if self.slip:
            slipped = self.slipped[state, random.integers(len(NEIGHBOURS))]
            cell = torch.where(random.uniform() < self.slip, slipped, cell)
        return cell, -1.0, cell == GOAL


def _arrivals(moves: Sequence[tuple[int, int]], wind: Sequence[int]) -> Tensor:
    """Where each move leads from each cell, ``[cells, moves]``."""
    cells, (down, right) = torch.arange(ROWS * COLUMNS)[:, None], torch.tensor(moves).T
    rows, columns = cells // COLUMNS, cells % COLUMNS
    rows = rows + down - torch.tensor(wind)[columns]
    return rows.clamp(0, ROWS - 1) * COLUMNS + (columns + right).clamp(0, COLUMNS - 1)
