"""The folder of a run: who owns it, its config, and how far it got."""

import csv
import json
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from torchtrace import migrations
from torchtrace.errors import UsageError
from torchtrace.training import checkpoint
from torchtrace.training.config import Config, parse
from torchtrace.training.files import replacing

EVENTS = "events.out.tfevents.*"
EPISODES_HEADER = "step,return,length\n"


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.episodes_file = self.path / "episodes.csv"
        self.summary_file = self.path / "summary.json"
        self.checkpoint_file = self.path / checkpoint.NAME
        self.error_file = self.path / "error.txt"
        # A finished run that is given more steps saves here, and stays as it was until those are done.
        self._extension = self.path / "extension"

    def __str__(self) -> str:
        return str(self.path)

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

    def load_values(self) -> dict[str, Any]:
        """The config as plain data, which needs none of the user's modules."""
        if not self.config_file.is_file():
            raise UsageError(
                f"{self.path} is not the folder of a run: it has no config.yaml "
                "(to go on with a sweep, repeat its command)"
            )
        try:
            return migrations.config(yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader))
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UsageError(f"{self.config_file}: {error}") from error

    def load_config(self) -> Config:
        values = self.load_values()
        try:
            return parse(values)
        except UsageError as error:
            raise UsageError(f"{self.config_file}: {error}") from error

    def load_latest_config(self) -> Config:
        if self.latest() == self.path:
            return self.load_config()
        return parse(checkpoint.load(self.latest())["config"])

    def latest(self) -> Path:
        """The folder with the latest checkpoint."""
        return self._extension if (self._extension / checkpoint.NAME).exists() else self.path

    def was_extended_from(self, config: Config) -> bool:
        """Several environments may pass the last step together."""
        return any((self.path / f"steps={config.steps + extra}").exists() for extra in range(config.num_envs))

    def place_to_save(self) -> Path:
        if not self.summary_file.exists():
            return self.latest()
        self._extension.mkdir(exist_ok=True)
        return self._extension

    def episodes_at(self, sizes: dict[str, int]) -> str:
        """``episodes.csv`` as it was when ``sizes`` was taken, even if an editor has since saved it."""
        rows, size = [EPISODES_HEADER], len(EPISODES_HEADER)
        with (
            suppress(OSError, ValueError, TypeError),
            self.episodes_file.open(encoding="utf-8-sig", newline="") as file,
        ):
            for row in list(filter(any, csv.reader(file)))[1:]:
                if size < sizes[self.episodes_file.name]:
                    rows.append(episode_row(*map(float, row)))
                    size += len(rows[-1])
        if size != sizes[self.episodes_file.name] or not self.episodes_file.exists():
            raise UsageError(f"{self.episodes_file} is missing, or its rows are not those of the checkpoint")
        return "".join(rows)

    def save_config(self, config: Config) -> None:
        with replacing(self.config_file) as file:
            values = {"format": migrations.FORMAT} | config.plain()
            yaml.dump(values, file, yaml.CSafeDumper, encoding="utf-8", sort_keys=False)

    def load_summary(self) -> dict[str, Any] | None:
        """None unless the run has finished."""
        try:
            return json.loads(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UsageError(f"{self.summary_file} is damaged: {error}") from error

    def save_error(self, error: BaseException) -> None:
        with suppress(OSError):  # the error may be that the disk is full
            self.error_file.write_text(f"{str(error) or type(error).__name__}\n", encoding="utf-8")

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        self.error_file.unlink(missing_ok=True)
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self.save_error(error)
            raise

    def finish(self, config: Config, summary: dict[str, Any]) -> None:
        """An extension takes the finished run's place, which moves to ``steps=N``. A kill loses nothing."""
        if self.latest() != self.path:
            if earlier := self.load_summary():
                kept = self.path / f"steps={earlier['steps']}"
                kept.mkdir(exist_ok=True)
                shutil.copyfile(self.checkpoint_file, kept / checkpoint.NAME)
                self.summary_file.replace(kept / self.summary_file.name)
            for old in self.path.glob(checkpoint.ENVIRONMENTS):
                old.unlink()
            for new in self._extension.glob(checkpoint.ENVIRONMENTS):
                shutil.copyfile(new, self.path / new.name)
            self.save_config(config)
            (self._extension / checkpoint.NAME).replace(self.checkpoint_file)
        shutil.rmtree(self._extension, ignore_errors=True)
        with replacing(self.summary_file) as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)


def episode_row(step: float, total_reward: float, length: float) -> str:
    return f"{int(step)},{total_reward!r},{int(length)}\n"
