"""Writes a run's curves to TensorBoard and its episodes to CSV."""

from collections.abc import Sequence

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from torchtrace.envs import Episode
from torchtrace.training.folder import RunFolder


class Logs:
    def __init__(self, folder: RunFolder) -> None:
        self._writer = SummaryWriter(str(folder.path), max_queue=1000, flush_secs=5)
        self._csv = folder.episodes_file.open("w", encoding="utf-8", newline="")
        self._csv.write("step,return,length\n")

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
