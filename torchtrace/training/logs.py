"""Writes a run's curves to TensorBoard and its episodes to CSV."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from torch.utils.tensorboard.summary import hparams

from torchtrace.envs.runner import Episode
from torchtrace.training.events import EventFile
from torchtrace.training.files import replacing
from torchtrace.training.folder import EPISODES_HEADER, EVENTS, RunFolder, episode_row

_SECONDS_BETWEEN_FLUSHES = 1


def rewind(folder: RunFolder, sizes: dict[str, int]) -> None:
    """Go back to the logs as they were when ``sizes`` was taken, so that no step appears twice."""
    episodes = folder.episodes_at(sizes) if sizes else EPISODES_HEADER
    with replacing(folder.episodes_file) as csv:
        csv.write(episodes.encode())
    for file in folder.path.glob(EVENTS):
        if file.name not in sizes:
            file.unlink()
        elif file.stat().st_size > sizes[file.name]:
            os.truncate(file, sizes[file.name])


class Logs:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writer = EventFile(folder.path)
        self._csv = folder.episodes_file.open("a", encoding="utf-8", newline="")
        self._episodes: defaultdict[str, list[float]] = defaultdict(list)
        self.info_keys: set[str] = set()
        self._flush()

    def sizes(self) -> dict[str, int]:
        """Write everything out, and return the length of each file."""
        self._flush()
        os.fsync(self._csv.fileno())
        files = (self._folder.episodes_file, *self._folder.path.glob(EVENTS))
        return {file.name: file.stat().st_size for file in files}

    def hyperparameters(self, options: dict[str, object]) -> None:
        values = {
            key: value if isinstance(value, int | float) else str(value) for key, value in options.items()
        }
        # add_hparams would file them under a second run. Without the first summary, which lists the columns,
        # TensorBoard takes them from all the runs, and not from the first that it finds.
        for summary in hparams(values, {})[1:]:
            self._writer.summary(summary)

    def episodes(self, episodes: Sequence[tuple[int, Episode]]) -> None:
        for step, (total_reward, length, info) in episodes:
            self._csv.write(episode_row(step, total_reward, length))
            self.info_keys |= info.keys()
            values = {"charts/episodic_return": total_reward, "charts/episodic_length": length}
            values |= {f"info/{key}": value for key, value in info.items()}
            self._writer.scalars(step, values.items())
            for tag, value in values.items():
                self._episodes[tag].append(value)
        if time.monotonic() > self._flush_at:
            self._flush()

    def episode_means(self) -> dict[str, float]:
        """Over the episodes since the last call."""
        means = {tag: fmean(values) for tag, values in self._episodes.items()}
        self._episodes.clear()
        return means

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._writer.scalars(step, values.items())

    def close(self) -> None:
        self._writer.close()
        self._csv.close()

    def _flush(self) -> None:
        self._writer.flush()
        self._csv.flush()
        self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES
