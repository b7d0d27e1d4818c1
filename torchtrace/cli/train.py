"""``torchtrace-train`` and ``python train.py``."""

import gc
import os
import re
import shlex
import sys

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
    keys_set_by,
    load_config,
    refuse_ignored,
    resumed,
    set_in_file,
)
from torchtrace.cli.console import command, plain_errors, prepare
from torchtrace.errors import UsageError
from torchtrace.training.config import Config, unknown_key
from torchtrace.training.folder import RunFolder
from torchtrace.training.relevance import refuse_changes
from torchtrace.training.run import Run
from torchtrace.training.signals import Stopped

_LAUNCHERS = {"joblib": "hydra-joblib-launcher", "submitit": "hydra-submitit-launcher"}


def job(composed: DictConfig) -> float:
    """Train, or continue, one run. The score is returned for sweepers that optimise it."""
    prepare()
    if HydraConfig.get().mode != RunMode.MULTIRUN:
        with plain_errors(OmegaConfBaseException):  # before Hydra adds a line of its own
            return _train(*_single_run(composed))
    config = checked(composed)
    folder = RunFolder(config.out) if config.out and RunFolder(config.out).config_file.exists() else None
    if folder:
        refuse_changes(folder.load_config(), config, extend=False, place=folder.path)
    return _train(config, folder, in_sweep=True)


def _single_run(composed: DictConfig) -> tuple[Config, RunFolder | None]:
    launch, config = HydraConfig.get(), checked(composed)
    keys, folder = keys_set_by(launch.overrides.task), None
    if composed.get("resume") is not None:
        folder = RunFolder(str(composed.resume))
        if config.out and RunFolder(config.out).path.resolve() != folder.path.resolve():
            raise UsageError("out: a run resumes in its own folder; to keep the original, resume a copy")
        config = resumed(folder.load_config(), config, keys)
    elif launch.job.config_name != "config" or str(CONF) not in [
        s.path for s in launch.runtime.config_sources
    ]:
        keys += set_in_file(config)
    refuse_ignored(config, keys)
    return config, folder


def _train(config: Config, folder: RunFolder | None, *, in_sweep: bool = False) -> float:
    try:
        run = Run(config)
    except Exception as error:
        if folder and in_sweep:
            folder.save_error(error)
        raise
    folder = folder or RunFolder.create(config)
    try:
        summary = run.train(folder)
    except Stopped as stop:
        resume = shlex.quote(f"resume={shlex.quote(str(folder.path))}")
        stop.message += " Run the same command to go on." if in_sweep else f" Go on with {resume}"
        raise
    score, mode = summary[run.score.name], "compiled" if summary["compiled"] else "not compiled"
    print(
        f"{config.algo} on {config.env}: {run.score.name} {score:.4g} after {summary['steps']:,} steps "
        f"({summary['steps_per_second']:,.0f} steps/s, {mode})\nResults: {folder.path}"
    )
    if not in_sweep:
        print(f"Curves:  {command('tensorboard')} --logdir {shlex.quote(str(folder.path))}")
    return score


def main() -> None:
    # Otherwise each full collection, and the exit, would walk through all that torch has imported.
    gc.freeze()
    prepare()
    # Hydra's parser takes -m only before or after all the options.
    sys.argv[1:] = sorted(sys.argv[1:], key=lambda argument: argument not in ("-m", "--multirun"))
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
        known = [*load_config().flat(), "resume", "net", "optimizer"]
        if typo[1] in known:
            return UsageError(f"{typo[1]}: your config file lacks it; list 'config' under its defaults")
        return unknown_key(typo[1], known)
    choice = re.search(r"Could not find '(algo|optimizer|net|preset)/(.*)'", message)
    if choice:
        names = ", ".join(sorted(file.stem for file in (CONF / choice[1]).glob("*.yaml")))
        return UsageError(f"{choice[1]}: there is no {choice[2]!r}; choose from {names}")
    launcher = re.search(r"Could not (?:find|load) 'hydra/launcher/(joblib|submitit)", message)
    if launcher:
        package = _LAUNCHERS[launcher[1]]
        return UsageError(f"hydra/launcher: needs the package {package}: pip install {package}")
    return UsageError(message.partition("Config search path")[0])
