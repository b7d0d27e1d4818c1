"""The files of a run."""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from torchtrace.errors import UsageError
from torchtrace.training.config import Config

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.episodes_file = self.path / "episodes.csv"
        self.summary_file = self.path / "summary.json"
        self.checkpoint_file = self.path / "checkpoint.pt"

    @classmethod
    def create(cls, config: Config) -> "RunFolder":
        """Claim ``config.out``, or a new folder under ``runs/``."""
        try:
            if config.out is None:
                Path("runs").mkdir(exist_ok=True)
                name = safe_name(f"{config.env}-{config.algo}-{time.strftime('%Y%m%d-%H%M%S')}-")
                folder = cls(Path("runs", Path(tempfile.mkdtemp(prefix=name, dir="runs")).name))
            else:
                folder = cls(config.out)
                folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"out: {error}") from error
        try:
            # Exclusive creation: of two runs started together, only one gets the folder.
            with folder.config_file.open("x", encoding="utf-8") as file:
                yaml.safe_dump(config.model_dump(), file, sort_keys=False)
        except FileExistsError:
            raise UsageError(f"out: {folder.path} holds another run; choose a new folder") from None
        return folder

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with _replacing(self.checkpoint_file) as file:
            torch.save({"format": FORMAT, **state}, file)

    def save_summary(self, summary: dict[str, Any]) -> None:
        with _replacing(self.summary_file) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside ``path`` and then swap, so that a kill or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
