"""A run's training environments, in this process or in one process each."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchtrace.envs.intake import Intake, blank_timestep
from torchtrace.envs.runner import Episode, Runner
from torchtrace.envs.worker import Worker
from torchtrace.spaces import Task


class EnvGroup:
    """``timestep`` holds the latest time step of each, in arrays that never move."""

    def __init__(self, task: Task, count: int) -> None:
        self.task, self.timestep = task, blank_timestep(task, count)
        self.steps = 0
        """Transitions so far. Steps that only reset are not counted."""
        self.episodes: list[tuple[int, Episode]] = []
        """Each with the number of steps at its end."""
        self._runners: list[Any] = []
        self._workers: list[Worker] = []
        self._exits = ExitStack()

    @property
    def is_open(self) -> bool:
        return bool(self._runners)

    def open(self, make_runner: Callable[[Intake], Runner], *, asynchronous: bool) -> None:
        for row in range(len(self.timestep.first)):
            if asynchronous:
                self._workers.append(Worker(make_runner, self.task, self.timestep, row))
            self._runners.append(
                self._workers[-1] if asynchronous else make_runner(Intake(self.task, self.timestep, row))
            )
            self._exits.callback(self._runners[-1].close)

    def reset(self, seed: int) -> None:
        # Gymnasium's own seed + i would give runs with neighbouring seeds the same environments.
        seeds = np.random.SeedSequence([seed, 2, self.steps]).generate_state(len(self._runners)).tolist()
        is_plain = len(seeds) == 1 and not self.steps and seed < 2**32
        for runner, each in zip(self._runners, [seed] if is_plain else seeds, strict=True):
            runner.reset(each)

    def step(self, actions: NDArray[Any]) -> None:
        chosen, ended = self.task.env_actions(actions), []
        for worker, action in zip(self._workers, chosen):  # noqa: B905
            worker.begin_step(action)
        for runner, action in zip(self._runners, chosen):  # noqa: B905
            self.steps += not runner.ended
            if episode := runner.step(action):
                ended.append(episode)
        if ended:
            self.episodes += [(self.steps, episode) for episode in ended]

    def snapshot(self) -> bytes | None:
        snapshots = [runner.snapshot() for runner in self._runners]
        if not all(snapshots):
            return None
        return pickle.dumps(
            {"runners": snapshots, "generators": [w.call("generators") for w in self._workers]}
        )

    def restore(self, saved: dict[str, Any]) -> None:
        for runner, snapshot in zip(self._runners, saved["runners"], strict=True):
            runner.restore(snapshot)
        # A run may go on with another vectorization, and then one list or the other is empty.
        for worker, generators in zip(self._workers, saved["generators"], strict=False):
            worker.call("generators", generators)

    def close(self) -> None:
        for worker in self._workers:
            worker.begin_closing()
        self._exits.close()
