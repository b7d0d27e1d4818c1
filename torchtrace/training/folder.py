"""The folder of a run: who owns it, its config, and how far it got."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

import yaml
from filelock import FileLock, Timeout

from torchtrace.errors import UsageError
from torchtrace.training.config import Config, parse

EVENTS = "events.out.tfevents.*"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.episodes_file = self.path / "episodes.csv"
        self.summary_file = self.path / "summary.json"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.error_file = self.path / "error.txt"

    @classmethod
    def create(cls, config: Config) -> Self:
        """Take ``config.out``, or a new folder under ``runs/``, for a new run."""
        name = f"{config.env}-{config.algo}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        folder = cls(config.out or Path("runs", safe_name(name)))
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"out: {error}") from error
        with folder.locked():
            files = (folder.config_file, folder.episodes_file, folder.summary_file, folder.checkpoint_file)
            if any(file.exists() for file in files) or any(folder.path.glob(EVENTS)):
                raise UsageError(f"out: {folder.path} holds another run; choose a new folder, or use resume=")
            folder.save_config(config)
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system lets go of the lock however this one ends."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"out: {self.path} is in use by a run that is still going") from None
        try:
            yield
        finally:
            lock.release()

    def load_config(self) -> Config:
        if not self.config_file.is_file():
            raise UsageError(
                f"{self.path} is not the folder of a run: it has no config.yaml "
                "(to go on with a sweep, repeat its command)"
            )
        try:
            return parse(yaml.safe_load(self.config_file.read_bytes()))
        except (yaml.YAMLError, UsageError) as error:
            raise UsageError(f"{self.config_file}: {error}") from error

    def save_config(self, config: Config) -> None:
        with replacing(self.config_file) as file:
            yaml.safe_dump(config.model_dump(), file, encoding="utf-8", sort_keys=False)

    def load_summary(self) -> dict[str, Any] | None:
        """None unless the run has finished."""
        try:
            return json.loads(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UsageError(f"{self.summary_file} is damaged: {error}") from error

    def save_error(self, error: Exception) -> None:
        with suppress(OSError):  # the error may be that the disk is full
            self.error_file.write_text(f"{str(error) or type(error).__name__}\n", encoding="utf-8")

    def save_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary_file) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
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
