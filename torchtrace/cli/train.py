"""``torchtrace-train`` and ``python train.py``."""

import os
import re
import shlex

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from torchtrace.cli.compose import (
    CONF,
    checked,
    load_config,
    override_keys,
    refuse_ignored,
    resumed,
    set_in_file,
)
from torchtrace.cli.console import command, plain_errors, prepare
from torchtrace.errors import UsageError
from torchtrace.training.config import unknown_key
from torchtrace.training.folder import RunFolder
from torchtrace.training.relevance import refuse_changes
from torchtrace.training.run import Run

_LAUNCHERS = {"joblib": "hydra-joblib-launcher", "submitit": "hydra-submitit-launcher"}


def job(composed: DictConfig) -> float:
    """Train, or continue, one run. The score is returned for sweepers that optimise it."""
    prepare()
    launch, config = HydraConfig.get(), checked(composed)
    keys, folder = override_keys(launch.overrides.task), None
    if composed.get("resume") is not None:
        folder = RunFolder(str(composed.resume))
        config = resumed(folder.load_config(), config, keys)
    elif launch.mode == RunMode.MULTIRUN and config.out and RunFolder(config.out).config_file.exists():
        folder = RunFolder(config.out)
        refuse_changes(folder.load_config(), config, extend=False, place=folder.path)
    elif launch.job.config_name != "config" or not any(
        s.path == str(CONF) for s in launch.runtime.config_sources
    ):
        keys += set_in_file(config)
    refuse_ignored(config, keys)

    try:
        run = Run(config)
    except UsageError as error:
        if folder and launch.mode == RunMode.MULTIRUN:
            folder.error_file.write_text(f"{error}\n", encoding="utf-8")
        raise
    folder = folder or RunFolder.create(config)
    summary = run.train(folder)
    score, mode = summary[run.score.name], "compiled" if summary["compiled"] else "eager"
    print(
        f"{config.algo} on {config.env}: {run.score.name} {score:.4g} after {summary['steps']:,} steps "
        f"({summary['steps_per_second']:,.0f} steps/s, {mode})\nResults: {folder.path}"
    )
    if launch.mode != RunMode.MULTIRUN:
        print(f"Curves:  {command('tensorboard')} --logdir {shlex.quote(str(folder.path))}")
    return score


def main() -> None:
    prepare()
    # Have Hydra pass errors on, instead of printing them its own way.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with plain_errors(HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError):
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
        except ConfigCompositionException as error:
            raise _reworded(str(error)) from error


def _reworded(message: str) -> UsageError:
    """Hydra answers a typo by advising a "+", and an unknown choice with its whole search path."""
    typo = re.match(r"Could not override '(.+)'\.\nTo append", message)
    if typo and not typo[1].startswith(("env_kwargs.", "optimizer.", "hydra.")):
        return unknown_key(typo[1], [*load_config().flat(), "resume", "net", "optimizer"])
    launcher = re.search(r"Could not (?:find|load) 'hydra/launcher/(joblib|submitit)", message)
    if launcher:
        package = _LAUNCHERS[launcher[1]]
        return UsageError(f"hydra/launcher: needs the package {package}: pip install {package}")
    return UsageError(message.partition("Config search path")[0])
