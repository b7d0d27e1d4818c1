"""Steps that are waiting for enough of the future to make their targets."""

import copy
from typing import Any

from torchtrace.errors import UsageError


class Backlog:
    """A queue for each environment. A step falls due once ``wait`` steps are queued, or its episode ends.

    With ``wait`` None, steps wait for the end, and an episode may have at most ``limit`` of them.
    """

    def __init__(self, num_envs: int, wait: int | None, limit: int) -> None:
        self._queues: list[list[Any]] = [[] for _ in range(num_envs)]
        self._wait, self._limit = wait, limit

    def add(self, env: int, step: Any, *, ended: bool) -> tuple[list[Any], int]:
        """Return the environment's queued steps, and how many of the oldest have now left the queue."""
        queue = self._queues[env]
        queue.append(step)
        if self._wait is None and len(queue) > self._limit:
            raise UsageError(
                f"max_episode_length: this method waits for the end of each episode, and one has passed its "
                f"limit of {self._limit:,} steps. For a continuing task, use a finite n or a trace method."
            )
        due = len(queue) if ended else int(len(queue) == self._wait)
        if due:
            self._queues[env] = queue[due:]
        return queue, due

    def drain(self) -> list[list[Any]]:
        """Empty the queues, and return what they held."""
        queues, self._queues = self._queues, [[] for _ in self._queues]
        return queues

    def state_dict(self) -> dict[str, Any]:
        return {"queues": [list(queue) for queue in self._queues]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._queues = copy.deepcopy(state["queues"])
