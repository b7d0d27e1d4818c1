"""``torchtrace.train``, for scripts and notebooks."""

import pkgutil
import signal
from collections.abc import Callable
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtrace._randomness import borrowed_globals
from torchtrace._signals import Stopped
from torchtrace.cli.layers import ConfigFiles
from torchtrace.cli.reading import read
from torchtrace.errors import UsageError
from torchtrace.training.evaluation import Score
from torchtrace.training.policy import TrainedPolicy
from torchtrace.training.run import Run


class Result(NamedTuple):
    score: float
    folder: Path
    policy: TrainedPolicy


def train(*, on_log: Callable[[dict[str, float]], object] | None = None, **options: Any) -> Result:
    """Make one run, as ``train.py`` does with the same options: ``train(algo="qsigma", n=4, steps=5000)``.

    Give a section as a dict, as in ``net={"hidden": [32]}``, and your own parts as themselves or by name.

    Args:
        on_log: gets each logged row: ``step``, and the values by their TensorBoard tags.
    """
    request, threads = read(ConfigFiles(), _plain(options), "train()"), torch.get_num_threads()
    try:
        with borrowed_globals(request.config.seed):
            run = Run(request.config, request.folder)
            summary = run.train(on_log) if on_log else run.train()
    except Stopped as stop:
        message = f"{stop.message} Go on with resume={str(run.folder)!r}."
        raise (KeyboardInterrupt if stop.number == signal.SIGINT else SystemExit)(message) from None
    finally:
        torch.set_num_threads(threads)
    return Result(Score.in_summary(summary).value, Path(str(run.folder)), run.policy())


def _plain(value: Any) -> Any:
    """As a config file would hold it, so that the run can be resumed and its policy loaded."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, torch.device):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    with suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(name := f"{value.__module__}.{value.__qualname__}") is value:
            return name.removeprefix("torchtrace.returns.control.")
    raise UsageError(
        f"{value!r:.60} cannot be saved in a config: give plain data, or a top-level class or method"
    )
