"""Finds runs, and groups those that differ only in their seeds."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from torchtrace.errors import UsageError
from torchtrace.report.curves import TRAINING_RETURN, logged_tags, read_curve
from torchtrace.training.config import stored_identity
from torchtrace.training.evaluation import Score
from torchtrace.training.folder import RunFolder

# Asked first whether they tell groups apart, since they explain most other differences.
_LEADING = ("env", "algo", "method", "preset", "optimizer.name", "net.kind", "n", "sigma", "lam", "lr")


class Finished(NamedTuple):
    score: float
    curve: NDArray[Any]
    folder: str

    @property
    def mean(self) -> float:
        """The mean height of the curve, which tells runs apart when all end at the same score."""
        logged = self.curve[~np.isnan(self.curve)]
        return float(logged.mean()) if len(logged) else math.nan


class Problem(NamedTuple):
    run: str
    status: str
    detail: str


@dataclass
class Group:
    options: dict[str, Any]
    label: dict[str, Any] = field(default_factory=dict)
    """The options that tell it from the other groups. One that means nothing to it is absent."""
    metric: str = ""
    """What the scores are, or nothing if no run has finished."""
    curve_tag: str = TRAINING_RETURN
    runs: dict[int, Finished] = field(default_factory=dict)
    uncounted: list[tuple[int, Problem]] = field(default_factory=list)
    """By seed."""

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs.values()]

    @property
    def training_returns(self) -> list[float]:
        return [run.mean for run in self.runs.values()]

    @property
    def sign(self) -> int:
        """−1 where a lower score is better."""
        return -1 if "error" in self.metric or "loss" in self.metric else 1

    @property
    def task(self) -> str:
        own = [f"{key}={value}" for key, value in self.label.items() if key != "env" and is_of_the_task(key)]
        return ", ".join([self.options["env"], *own])

    def count(self, status: str) -> int:
        return sum(problem.status == status for _, problem in self.uncounted)


def is_of_the_task(key: str) -> bool:
    return key.partition(".")[0] in ("env", "env_kwargs", "wrappers")


def collect(root: Path, metric: str | None = None) -> tuple[list[Group], list[Problem]]:
    """Every run under ``root`` is either counted in a group or listed as a problem.

    Args:
        metric: a logged tag to take the place of the runs' own scores and curves.
    """
    paths = sorted({file.parent for name in ("config.yaml", "episodes.csv") for file in root.rglob(name)})
    if not paths:
        raise UsageError(f"there are no runs under {root}")
    groups: dict[str, Group] = {}
    problems = []
    for path in paths:
        name = str(path.relative_to(root))
        try:
            problem = _add(groups, RunFolder(path), name, metric)
        except (ValueError, OSError, KeyError, TypeError, DecodeError) as error:
            problem = Problem(name, "unreadable", str(error))
        problems += [problem] if problem else []
    lacking = [problem.run for problem in problems if problem.status == "not logged"]
    if lacking and not any(group.runs for group in groups.values()):
        tags = ", ".join(sorted(logged_tags(RunFolder(root / lacking[0]))))
        raise UsageError(f"metric: no run logged {metric!r}; choose from {tags}")
    return _labelled(list(groups.values())), problems


def _add(groups: dict[str, Group], folder: RunFolder, name: str, metric: str | None) -> Problem | None:
    values = folder.load_values()
    options, summary, seed = stored_identity(values), folder.load_summary(), values["seed"]
    group = groups.setdefault(repr(sorted(options.items())), Group(options))

    def uncounted(status: str, detail: str) -> Problem:
        group.uncounted.append((seed, Problem(name, status, detail)))
        return group.uncounted[-1][1]

    if summary is None and folder.error_file.exists():
        return uncounted("failed", folder.error_file.read_text(encoding="utf-8"))
    if summary is None:
        return uncounted(
            "unfinished", "stopped or still running" if folder.episodes_file.exists() else "not started"
        )
    if seed in group.runs:
        return uncounted("repeated", f"seed {seed} of these options is already counted")
    own = Score.in_summary(summary)
    tag = metric or _curve_tag(own, values["agent"])
    curve = read_curve(folder, tag, options["steps"], summary["steps"])
    score = own.value
    if metric or tag == "losses/td_error":
        own, score = own._replace(name=tag), next(iter(curve[~np.isnan(curve)][::-1]), math.nan)
    if math.isnan(score):
        return uncounted("not logged", f"it has no {own.name}")
    group.metric, group.curve_tag, group.runs[seed] = own.name, tag, Finished(float(score), curve, name)
    return None


def _curve_tag(score: Score, agent: str) -> str:
    if score.name == "rms_error":
        return score.tag
    if agent == "prediction":  # its return is that of a fixed policy, and says nothing of its learning
        return "losses/td_error"
    return "charts/reward_rate" if score.name == "reward_rate" else TRAINING_RETURN


def _labelled(groups: list[Group]) -> list[Group]:
    """Label the groups with just enough options to tell them apart, and sort them."""
    chosen: list[str] = []

    def distinct(keys: list[str]) -> int:
        return len({repr([group.options.get(key) for key in keys]) for group in groups})

    keys = list(dict.fromkeys([*_LEADING, *(key for group in groups for key in group.options)]))
    for key in keys:
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    # In a search, one drawn number tells all the trials apart, but the others were varied too.
    kinds = [key for key in chosen if not any(is_number(group.options.get(key)) for group in groups)]
    chosen += [
        key
        for key in keys
        if key not in chosen and distinct([*kinds, key]) > max(distinct(kinds), len(groups) / 2)
    ]
    for group in groups:
        values = {key: group.options[key] for key in chosen or ["algo"] if key in group.options}
        group.label = {
            key: np.inf if key == "n" and value is None else value for key, value in values.items()
        }
    return sorted(groups, key=lambda group: [_order(group.label.get(key)) for key in chosen])


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if is_number(value) else (np.inf, str(value))


def label_keys(groups: list[Group]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.label))
