"""Families of environments that live in optional packages."""

import importlib
import re

import gymnasium as gym

from torchtrace.errors import UsageError


def register_family(env_id: str) -> None:
    """Import the package that provides this id, if it is one that does not register itself."""
    if env_id in gym.registry:
        return
    try:
        if env_id.startswith("MinAtar/") and not any(known.startswith("MinAtar/") for known in gym.registry):
            package = "minatar"
            importlib.import_module("minatar.gym").register_envs()
        elif re.match(r"ALE/|\w+NoFrameskip-", env_id):
            package = "ale-py"
            ale = importlib.import_module("ale_py")
            # Otherwise each new environment prints the emulator's banner.
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    except ImportError as error:
        raise UsageError(f"env: {env_id} needs the package {package}: pip install {package}") from error
