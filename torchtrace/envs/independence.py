"""Finds out whether two instances of an environment can run side by side."""

from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from torchtrace._nest import leaves
from torchtrace._randomness import borrowed_globals
from torchtrace.envs.intake import Intake, blank_timestep
from torchtrace.envs.make import EnvFactory
from torchtrace.envs.runner import Runner
from torchtrace.errors import UsageError, first_line
from torchtrace.spaces import Task

_STEPS = 7


def check_independence(make_env: EnvFactory, task: Task, advice: str) -> bool:
    """Refuse instances that exclude or disturb each other. False if they do not repeat, so none can tell."""
    with ExitStack() as stack:

        def another() -> _Trial:
            try:
                with borrowed_globals(0):
                    return stack.enter_context(closing(_Trial(make_env, task)))
            except Exception as error:
                raise UsageError(
                    f"env: a second instance cannot be made ({first_line(error)}); {advice}"
                ) from error

        first = another()
        alone, second = first.play(), another()
        if alone is None or alone != second.play():
            return False
        in_company = first.play(beside=second)
        # What it remembers of earlier episodes could also make it differ, so it must repeat alone.
        alone_again = alone if in_company == alone else first.play()
    if in_company != alone_again == alone:
        raise UsageError(f"env: its instances share one simulator, so they disturb each other; {advice}")
    return in_company == alone_again


class _Trial:
    def __init__(self, make_env: EnvFactory, task: Task) -> None:
        self._task, self._now = task, blank_timestep(task, 1)
        self._runner = Runner(make_env(), Intake(task, self._now, 0))

    def play(self, beside: "_Trial | None" = None) -> list[Any] | None:
        """All that a few steps give, or None if they fail, which the run itself will then report."""
        seen = []
        try:
            with borrowed_globals(0):
                for step in range(_STEPS + 1):
                    self._advance(step, seed=0)
                    seen.append([array.tobytes() for array in leaves(self._now)])
                    if beside:
                        with borrowed_globals(step):
                            beside._advance(step, seed=1)
        except Exception:
            return None
        return seen

    def close(self) -> None:
        self._runner.close()

    def _advance(self, step: int, seed: int) -> None:
        task, mask = self._task, self._now.mask
        if step == 0:
            self._runner.reset(seed)
        elif task.action.categorical:
            allowed = np.arange(task.actions) if mask is None or not mask.any() else mask[0].nonzero()[0]
            self._runner.step(task.env_actions(allowed[[(step + seed) % len(allowed)]])[0])
        else:
            self._runner.step(task.env_actions(np.full((1, task.actions), seed - 0.5))[0])
