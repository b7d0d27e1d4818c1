"""Finds runs, and groups those that differ only in their seeds."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchtrace.errors import UsageError
from torchtrace.training.config import stored_identity
from torchtrace.training.evaluation import Score
from torchtrace.training.folder import RunFolder

# Asked first whether they tell groups apart, since they explain most other differences.
_LEADING = ("env", "algo", "method", "preset", "optimizer.name", "net.kind", "n", "sigma", "lam", "lr")
_BINS = 25


class Finished(NamedTuple):
    score: float
    curve: NDArray[Any]
    """The mean training return in equal spans of steps; NaN before the first episode's end."""


class Problem(NamedTuple):
    run: str
    status: str
    detail: str


@dataclass
class Group:
    options: dict[str, Any]
    label: dict[str, Any] = field(default_factory=dict)
    """The options that tell it from the other groups. One that means nothing to it is absent."""
    metric: str = "eval_return"
    runs: dict[int, Finished] = field(default_factory=dict)
    failed: int = 0
    unfinished: int = 0

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs.values()]

    @property
    def training_returns(self) -> list[float]:
        """The mean height of each run's curve, which tells runs apart when all end at the same score."""
        with warnings.catch_warnings(action="ignore"):  # a run in which no episode ended gives NaN
            return [float(np.nanmean(run.curve)) for run in self.runs.values()]


def collect(root: Path) -> tuple[list[Group], list[Problem]]:
    """Every run under ``root`` is either counted in a group or listed as a problem."""
    paths = sorted({file.parent for name in ("config.yaml", "episodes.csv") for file in root.rglob(name)})
    if not paths:
        raise UsageError(f"there are no runs under {root}")
    groups: dict[str, Group] = {}
    problems = []
    for path in paths:
        try:
            problem = _add(groups, RunFolder(path))
        except (ValueError, OSError, KeyError, TypeError) as error:
            problem = ("unreadable", str(error))
        if problem:
            problems.append(Problem(str(path.relative_to(root)), *problem))
    return _labelled(list(groups.values())), problems


def _add(groups: dict[str, Group], folder: RunFolder) -> tuple[str, str] | None:
    values = folder.load_values()
    options, summary, seed = stored_identity(values), folder.load_summary(), values["seed"]
    group = groups.setdefault(repr(options), Group(options))
    if summary is None and folder.error_file.exists():
        group.failed += 1
        return "failed", folder.error_file.read_text(encoding="utf-8")
    if summary is None:
        group.unfinished += 1
        return "unfinished", "stopped or still running" if folder.episodes_file.exists() else "not started"
    if seed in group.runs:
        return "repeated", f"seed {seed} of these options is already counted"
    group.metric, score, _ = Score.in_summary(summary)
    group.runs[seed] = Finished(score, _curve(folder, options["steps"], summary["steps"]))
    return None


def _curve(folder: RunFolder, steps: int, last: int) -> NDArray[Any]:
    with warnings.catch_warnings(action="ignore"):  # a continuing task has no rows
        step, total = np.loadtxt(folder.episodes_file, delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2).T
    step, total = step[step <= last], total[step <= last]  # the rest are of an unfinished extension
    bins = np.minimum((step - 1) * _BINS // steps, _BINS - 1).astype(int)
    counts, sums = np.bincount(bins, minlength=_BINS), np.bincount(bins, total, _BINS)
    means = np.divide(sums, counts, out=np.full(_BINS, np.nan), where=counts > 0)
    # A span in which no episode ends repeats the one before.
    return means[np.maximum.accumulate(np.arange(_BINS) * (counts > 0))]


def _labelled(groups: list[Group]) -> list[Group]:
    """Label the groups with just enough options to tell them apart, and sort them."""
    chosen: list[str] = []

    def distinct(keys: list[str]) -> int:
        return len({repr([group.options.get(key) for key in keys]) for group in groups})

    for key in dict.fromkeys([*_LEADING, *(key for group in groups for key in group.options)]):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    for group in groups:
        values = {key: group.options[key] for key in chosen or ["algo"] if key in group.options}
        group.label = {
            key: np.inf if key == "n" and value is None else value for key, value in values.items()
        }
    return sorted(groups, key=lambda group: [_order(group.label.get(key)) for key in chosen])


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))


def label_keys(groups: list[Group]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.label))
