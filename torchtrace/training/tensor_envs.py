"""A run's environments, when they are part of its learner's state."""

from collections.abc import Sequence

from torchtrace.envs.runner import Episode, check_length
from torchtrace.envs.tensor_group import check_fit
from torchtrace.training.learner import Learner


class InnerEnvs:
    """Does for tensor environments what ``EnvGroup`` does for Gymnasium's."""

    is_open = True

    def __init__(self, learner: Learner) -> None:
        self._learner, self.steps = learner, 0
        self.episodes: list[tuple[int, Episode]] = []

    def advance(self, until: int, stop: Sequence[int]) -> None:
        learner, count = self._learner, self._learner.config.num_envs
        state = learner.state
        assert state.episodes is not None
        size, read = len(state.episodes.rows) - 1, int(state.episodes.written)
        while self.steps < until and not stop:
            # An episode takes a reset and at least one step, so these calls cannot overfill the log.
            learner.repeat(min(max((until - self.steps) // count, 1), 2 * (size // count)))
            state = learner.state
            assert state.episodes is not None
            self.steps, written = int(state.steps), int(state.episodes.written)
            if written > read:
                self.episodes += state.episodes.since(read)
                read = written

    def snapshot(self) -> None:
        """They are saved with the learner."""

    def close(self) -> None:
        pass

    def check(self) -> None:
        envs, limit = self._learner.state.envs, self._learner.agent.episode_limit
        assert envs is not None
        check_fit(envs.misfit)
        if limit:
            check_length(max(*envs.length.tolist(), 0, *(e.length for _, e in self.episodes)), limit)
