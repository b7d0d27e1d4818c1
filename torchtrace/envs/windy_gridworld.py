"""The windy gridworld of Sutton & Barto, Example 6.5."""

from typing import Any

import gymnasium as gym

from torchtrace._checks import check_range

ROWS, COLUMNS = 7, 10
START, GOAL = (3, 0), (3, 7)
WIND = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
NEIGHBOURS = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right)


class WindyGridworld(gym.Env[Any, Any]):
    """Move up, right, down or left while a wind blows upwards; each step costs 1 until the goal.

    With probability ``slip`` a step lands on one of the eight neighbouring cells instead, whatever
    the action and the wind. The observation is row · 10 + column.
    """

    def __init__(self, slip: float = 0.0) -> None:
        check_range("slip", slip)
        self.slip = slip
        self.observation_space = gym.spaces.Discrete(ROWS * COLUMNS)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = START
        return self._observe(), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        row, column = self._cell
        down, right = MOVES[action]
        down -= WIND[column]
        if self.slip and self.np_random.random() < self.slip:
            down, right = NEIGHBOURS[self.np_random.integers(len(NEIGHBOURS))]
        self._cell = (min(max(row + down, 0), ROWS - 1), min(max(column + right, 0), COLUMNS - 1))
        return self._observe(), -1.0, self._cell == GOAL, False, {}

    def _observe(self) -> int:
        return self._cell[0] * COLUMNS + self._cell[1]
