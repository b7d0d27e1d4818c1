"""Checkpoints. ``checkpoint.pt`` holds only data; a pickled environment goes in a file of its own."""

import hashlib
import pickle
import zipfile
from typing import Any

import torch

from torchtrace.errors import UsageError
from torchtrace.training.folder import RunFolder, replacing

FORMAT = 1


def save(folder: RunFolder, state: dict[str, Any], environment: bytes | None) -> None:
    """The environment's file is named for its contents, so the old pair stays whole until the swap."""
    name = None if environment is None else _environment_name(environment)
    try:
        if name and environment:
            with replacing(folder.path / name) as file:
                file.write(environment)
        with replacing(folder.checkpoint_file) as file:
            torch.save({"format": FORMAT, "environment": name, **state}, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError of its own, on top of the real cause.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"cannot save {folder.checkpoint_file} ({cause}); any earlier one is intact") from error
    for old in folder.path.glob("environment-*.pkl"):
        if old.name != name:
            old.unlink()


def load(folder: RunFolder) -> dict[str, Any]:
    """Read ``checkpoint.pt`` without running any code from it."""
    path = folder.checkpoint_file
    if not path.is_file():
        raise UsageError(
            f"{folder.path} has no checkpoint.pt: give the folder of one run that has been saved"
        )
    try:
        # torch.load does not verify the checksums that it wrote.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        newer = state["format"] > FORMAT
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} holds more than data, so it was not opened") from error
    except Exception as error:  # damage can surface as almost any error
        raise UsageError(f"{path} is damaged, or is not a torchtrace checkpoint: {error}") from error
    if newer:
        raise UsageError(f"{path} has format {state['format']}, which needs a newer torchtrace")
    return state


def load_environment(folder: RunFolder, state: dict[str, Any]) -> bytes | None:
    if state["environment"] is None:
        return None
    path = folder.path / state["environment"]
    data = path.read_bytes() if path.is_file() else b""
    if _environment_name(data) != state["environment"]:
        raise UsageError(f"{path} is missing or damaged")
    return data


def _environment_name(data: bytes) -> str:
    return f"environment-{hashlib.sha256(data).hexdigest()[:16]}.pkl"
