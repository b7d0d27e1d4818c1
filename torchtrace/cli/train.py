"""``torchtrace-train`` and ``python train.py``."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from torchtrace.cli.compose import CONF, checked, load_config, override_keys, refuse_ignored
from torchtrace.cli.console import plain_errors, show_notes
from torchtrace.errors import UsageError
from torchtrace.training.config import unknown_key
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run


def job(composed: DictConfig) -> None:
    show_notes()
    config = checked(composed)
    refuse_ignored(config, override_keys(HydraConfig.get().overrides.task))
    run = Run(config)
    folder = RunFolder.create(config)
    summary = run.train(folder)
    speed = f"{summary['steps_per_second']:,.0f} steps/s, {'compiled' if summary['compiled'] else 'eager'}"
    print(
        f"{config.algo} on {config.env}: {run.score.name} {summary[run.score.name]:.4g} "
        f"after {summary['steps']:,} steps ({speed})\n"
        f"Results: {folder.path}\n"
        f"Curves:  {_tensorboard()} --logdir {shlex.quote(str(folder.path))}"
    )


def main() -> None:
    # An installed command does not look in the working folder, where users keep their envs and networks.
    sys.path.append(str(Path.cwd()))
    # Have Hydra pass errors on, instead of printing them its own way.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with plain_errors(HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError):
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
        except ConfigCompositionException as error:
            raise _reworded(error) from error


def _reworded(error: ConfigCompositionException) -> Exception:
    """Hydra answers a typo by advising a "+", and an unknown choice with its whole search path."""
    typo = re.match(r"Could not override '(.+)'\.\nTo append", str(error))
    if typo and not typo[1].startswith(("env_kwargs.", "optimizer.")):
        return unknown_key(typo[1], [*load_config().flat(), *(group.name for group in CONF.glob("*/"))])
    return UsageError(str(error).partition("Config search path")[0])


def _tensorboard() -> str:
    """The command, by its path if the virtual environment is not active."""
    beside = Path(sys.executable).with_name("tensorboard")
    return "tensorboard" if shutil.which("tensorboard") or not beside.exists() else shlex.quote(str(beside))
