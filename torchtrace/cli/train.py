"""``torchtrace-train`` and ``python train.py``."""

import gc
import math
import os
import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtrace._signals import Stopped
from torchtrace.cli.arguments import hidden, quote_path, register_file, split
from torchtrace.cli.console import command, plain_errors, prepare
from torchtrace.cli.layers import CONF, ConfigFiles
from torchtrace.cli.reading import Request, read_overrides
from torchtrace.cli.sweep import trial_folder
from torchtrace.errors import DivergedError, UsageError
from torchtrace.runtime import Shelf
from torchtrace.training.config import Config
from torchtrace.training.evaluation import Score
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run

_PLUGINS = {
    "joblib": "hydra-joblib-launcher",
    "submitit": "hydra-submitit-launcher",
    "optuna": "hydra-optuna-sweeper",
}
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_SHELF = Shelf()
_HELP = """\
Train an agent. Options are KEY=VALUE:

  torchtrace-train algo=qsigma n=4 env=CartPole-v1 steps=5e4
  torchtrace-train -m algo=sarsa,qsigma n=1,4 'seed=range(5)' out=runs/study
  torchtrace-train resume=RUN

algo: qsigma, sarsa, expected_sarsa, tree_backup, retrace, peng, dqn (replay); pqn (rollouts);
  sarsa_lambda, q_lambda, tree_backup_lambda, qsigma_lambda, qrc_lambda, actor_critic (traces);
  td_lambda, nstep_td, lambda_return, tdrc_lambda, emphatic_td (prediction); or your own module.Class

This command's options, and where each value comes from (docs/configuration.md explains them):
"""


def main() -> None:
    # Otherwise each full collection, and the exit, would walk through all that torch has imported.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    prepare()
    # Have Hydra pass errors on, instead of printing them its own way.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with plain_errors(HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError):
        try:
            _start()
        except ConfigCompositionException as error:
            raise _reworded(str(error)) from error


def job(composed: DictConfig) -> float | dict[str, str]:
    """Train, or continue, one run and give its score; or a planned population, and its failures' causes."""
    launch = HydraConfig.get()
    with chdir(launch.runtime.cwd):  # paths and modules are the user's, wherever hydra.job.chdir leads
        prepare()
        if "planned" in composed:
            return {path: cause for path in composed.planned if (cause := _member(RunFolder(path)))}
        overrides: Any = OmegaConf.to_container(launch.overrides.task, resolve=False)
        files = ConfigFiles.of_launch(launch)
        if launch.mode == RunMode.MULTIRUN:
            return _trial(read_overrides(files, overrides), launch.sweeper.get("direction"))
        with plain_errors(OmegaConfBaseException):  # before Hydra adds a line of its own
            request = read_overrides(files, overrides)
            return _train(Run(request.config, request.folder), in_sweep=False)


def _member(folder: RunFolder) -> str | None:
    try:
        if folder.load_summary() is None:  # Slurm starts a population again from its first job
            with folder.recording_errors():
                config = folder.load_config()
                run = Run(config, folder, _shelf_for(config))
            _train(run, in_sweep=True)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _shelf_for(config: Config) -> Shelf | None:
    return None if config.population == 1 else _SHELF


def _trial(request: Request, direction: object) -> float:
    """A job of another sweeper, such as Optuna's. If it diverges, it gets the worst score."""
    run, minimises = Run(request.config, None, _shelf_for(request.config)), "min" in str(direction)
    if direction is not None and minimises != run.scores_an_error:
        wanted = "minimize" if run.scores_an_error else "maximize"
        raise UsageError(
            f"hydra.sweeper.direction: set it to {wanted}, or the search will look for the worst run"
        )
    run.folder = trial_folder(run.config)
    try:
        return _train(run, in_sweep=True)
    except DivergedError as error:
        print(f"{run.folder}: {error}", file=sys.stderr)
        return math.inf if minimises else -math.inf


def _start() -> None:
    arguments = get_args_parser().parse_intermixed_args()
    directory = arguments.config_dir or arguments.config_path
    if directory and not Path(directory).is_dir():
        raise UsageError(f"--config-dir: there is no folder {directory}")
    name = register_file(directory, arguments.config_name)
    files = ConfigFiles(directory, name)
    # The run writes its own folder, so Hydra's ways to name one mean out=.
    lines = [re.sub(r"^\+*hydra\.(run|sweep)\.dir=", "out=", line) for line in arguments.overrides]
    if len({line for line in lines if split(line)[1] == "out"}) > 1:
        raise UsageError("out: give one folder, as out= or as hydra.run.dir=")
    if arguments.help or arguments.cfg == "job":
        print(*[_HELP] * arguments.help, _annotated(read_overrides(files, lines)), sep="\n")
        return
    # Where other sweepers leave their own results.
    root = next(
        (split(quote_path(line))[2] for line in lines if split(line)[1] == "out" and "${" not in line), "null"
    )
    lines = [line if files.is_hydras(split(line)[1]) else hidden(line) for line in lines]
    if (
        not arguments.multirun
        and not any(line.startswith("hydra.mode=") for line in lines)
        and name == "config"
    ):
        read_overrides(files, lines)  # for a plain error where Hydra would advise on sweeps
    flags = [word for word in sys.argv[1:] if word not in arguments.overrides]
    flags += [
        f"--config-name={name}",
        f"--config-path={CONF}",
        *([f"--config-dir={directory}"] if directory else []),
    ]
    sys.argv[1:] = [
        *flags,
        *lines,
        "hydra.run.dir=.",
        f"hydra.sweep.dir={root if root not in ('null', '') else 'runs'}",
    ]
    hydra.main(str(CONF), "config", version_base="1.3")(job)()


def _train(run: Run, *, in_sweep: bool) -> float:
    try:
        summary = run.train()
    except Stopped as stop:
        resume = shlex.quote(f"resume={run.folder}")
        stop.message += " Run the same command to go on." if in_sweep else f" Go on with {resume}"
        raise
    score, mode = Score.in_summary(summary), "compiled" if summary["compiled"] else "not compiled"
    print(
        f"{run.config.algo} on {run.config.env}: {score.name} {score.value:.4g} "
        f"after {summary['steps']:,} steps ({summary['steps_per_second']:,.0f} steps/s, {mode}){score.caveat}"
    )
    print(f"Results: {run.folder}")
    if not in_sweep:
        print(f"Curves:  {command('tensorboard')} --logdir {shlex.quote(str(run.folder))}")
    return score.value


def _annotated(request: Request) -> str:
    """The config as YAML, with each value's source as a comment."""
    request.config.refuse(request.config.given_in_vain())

    def lines(values: dict[str, object], prefix: str) -> list[str]:
        found = []
        for key, value in values.items():
            if isinstance(value, dict) and value and not prefix:
                found += [f"{key}:", *lines(value, f"{key}.")]
            else:
                braced = yaml.safe_dump(
                    {key: value}, default_flow_style=True, width=10**6, allow_unicode=True
                )
                text = braced.removeprefix("{").removesuffix("}\n")
                source = request.sources.get(f"{prefix}{key}", "default")
                found.append(f"{'  ' * bool(prefix) + text:<36}  # {source}")
        return found

    return "\n".join(lines(request.config.plain() | {"out": request.config.out}, ""))


def _reworded(message: str) -> UsageError:
    """Hydra answers an unknown choice with its whole search path."""
    plugin = re.search(r"Could not (?:find|load) '(hydra/\w+)/(joblib|submitit|optuna)", message)
    if plugin:
        package = _PLUGINS[plugin[2]]
        return UsageError(f"{plugin[1]}: needs the package {package}: pip install {package}")
    return UsageError(message.partition("Config search path")[0])
