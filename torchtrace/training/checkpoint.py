"""Checkpoints. ``checkpoint.pt`` holds only data; a pickled environment goes in a file of its own."""

import hashlib
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from torchtrace import migrations
from torchtrace.errors import UsageError
from torchtrace.training.files import replacing

NAME = "checkpoint.pt"
ENVIRONMENTS = "environment-*.pkl"


def save(folder: Path, state: dict[str, Any], environment: bytes | None) -> None:
    """The environment's file is named for its contents, so the old pair stays whole until the swap."""
    name = None if environment is None else _environment_name(environment)
    try:
        if name and environment:
            with replacing(folder / name) as file:
                file.write(environment)
        with replacing(folder / NAME) as file:
            torch.save({"format": migrations.FORMAT, "environment": name, **state}, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError of its own, on top of the real cause.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"cannot save {folder / NAME} ({cause}); any earlier one is intact") from error
    for old in folder.glob(ENVIRONMENTS):
        if old.name != name:
            old.unlink()


def load(folder: Path) -> dict[str, Any]:
    """Read ``checkpoint.pt`` without running any code from it."""
    path = folder / NAME
    if not path.is_file():
        raise UsageError(f"{folder} has no checkpoint.pt: give the folder of one run that has been saved")
    try:
        # torch.load does not verify the checksums that it wrote.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return migrations.checkpoint(state)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} holds more than data, so it was not opened") from error
    except Exception as error:  # damage can surface as almost any error
        raise UsageError(f"{path} is damaged, or is not a torchtrace checkpoint: {error}") from error


def load_environment(folder: Path, state: dict[str, Any]) -> dict[str, Any] | None:
    """Unpickles, and so can run code."""
    if state["environment"] is None:
        return None
    path = folder / state["environment"]
    data = path.read_bytes() if path.is_file() else b""
    if _environment_name(data) != state["environment"]:
        raise UsageError(f"{path} is missing or damaged")
    return migrations.environments(pickle.loads(data), state["format"])


def _environment_name(data: bytes) -> str:
    return f"environment-{hashlib.sha256(data).hexdigest()[:16]}.pkl"
