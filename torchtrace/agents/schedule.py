"""Numbers that change over a run."""

import torch


class Schedule:
    """Moves in a straight line from ``start`` to ``end`` over ``steps`` steps, and stays there.

    Hand ``value`` to whatever uses the number. It is a tensor, so a compiled step sees it change.
    """

    def __init__(self, start: float, end: float, steps: int, device: torch.device | str = "cpu") -> None:
        self.start, self.end, self.steps = start, end, max(steps, 1)
        self.value = torch.tensor(float(start), device=device)
        self._cell = self.value.numpy() if self.value.is_cpu else self.value
        self._current = start

    def move_to(self, step: int) -> None:
        current = self.end if step >= self.steps else self.start + (self.end - self.start) * step / self.steps
        if current != self._current:
            self._cell[...] = self._current = current
