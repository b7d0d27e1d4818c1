"""The progress bar."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from tqdm import tqdm

from torchtrace.envs import Episode


class Progress:
    """Shows steps per second, the recent return and the time left, on a terminal only."""

    def __init__(self, steps: int, total: int) -> None:
        self._bar = tqdm(total=total, initial=steps, unit="step", unit_scale=True, disable=None, leave=False)
        self._recent: deque[float] = deque(maxlen=20)

    def update(self, steps: int, episodes: Sequence[Episode]) -> None:
        self._recent.extend(episode.total_reward for episode in episodes)
        if self._recent:
            self._bar.set_postfix_str(f"return {fmean(self._recent):.4g}", refresh=False)
        self._bar.update(steps - self._bar.n)

    def close(self) -> None:
        self._bar.close()
