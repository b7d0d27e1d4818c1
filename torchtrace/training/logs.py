"""Writes a run's curves to TensorBoard and its episodes to CSV."""

import os
from collections.abc import Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchtrace.envs import Episode
from torchtrace.training.folder import EVENTS, RunFolder


class Logs:
    def __init__(self, folder: RunFolder, sizes: dict[str, int]) -> None:
        """Start from the logs as they were when ``sizes`` was taken, so that no step appears twice."""
        self._folder = folder
        for file in self._files():
            if file.name not in sizes:
                file.unlink()
            elif file.stat().st_size > sizes[file.name]:
                os.truncate(file, sizes[file.name])
        self._writer = SummaryWriter(str(folder.path), max_queue=1000, flush_secs=5)
        self._csv = folder.episodes_file.open("a", encoding="utf-8", newline="")
        if not self._csv.tell():
            self._csv.write("step,return,length\n")

    def sizes(self) -> dict[str, int]:
        """Write everything out, and return the length of each file."""
        self._writer.flush()
        self._csv.flush()
        os.fsync(self._csv.fileno())
        return {file.name: file.stat().st_size for file in self._files()}

    def hyperparameters(self, options: dict[str, object], score_tag: str) -> None:
        values = {
            key: value if isinstance(value, int | float) else str(value) for key, value in options.items()
        }
        # add_hparams would file them under a second run, apart from the curves.
        for summary in hparams(values, {score_tag: 0}):
            self._writer._get_file_writer().add_summary(summary)

    def episodes(self, episodes: Sequence[Episode]) -> None:
        for step, total_reward, length in episodes:
            self._csv.write(f"{step},{total_reward!r},{length}\n")
            self.scalars(step, {"charts/episodic_return": total_reward, "charts/episodic_length": length})
        self._csv.flush()

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        self._writer.close()
        self._csv.close()

    def _files(self) -> list[Path]:
        return [*self._folder.path.glob(self._folder.episodes_file.name), *self._folder.path.glob(EVENTS)]
