"""Estimates over runs, with 95% percentile bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 2000

Scores = Sequence[Sequence[float]]
"""For each task, those of its runs."""


class Estimate(NamedTuple):
    middle: Any
    low: Any
    high: Any


def interquartile_mean(values: NDArray[Any]) -> NDArray[Any]:
    """The mean along the first axis, without the lowest and highest quarter (rounded down)."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def estimate(values: ArrayLike) -> Estimate:
    """The interquartile mean over runs, on the first axis. One run gives no interval."""
    return across_tasks([values])


def across_tasks(scores: Sequence[ArrayLike]) -> Estimate:
    """The interquartile mean over all the tasks' runs, which are resampled within their own tasks."""
    tasks, generator = [np.asarray(runs, float) for runs in scores], np.random.default_rng(0)
    resamples = np.concatenate([_resampled(runs, generator) for runs in tasks])
    return _estimate(interquartile_mean(np.concatenate(tasks)), interquartile_mean(resamples), tasks)


def probability_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """That one of our runs beats one of theirs, averaged over the tasks. A tie counts half."""
    pairs = [(np.array(a), np.array(b)) for a, b in zip(ours, theirs, strict=True)]
    generator = np.random.default_rng(0)

    def wins(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        return np.mean([(np.sign(run - b).mean(0) + 1) / 2 for run in a], 0)

    resamples = [wins(_resampled(a, generator), _resampled(b, generator)) for a, b in pairs]
    return _estimate(np.mean([wins(a, b) for a, b in pairs]), np.mean(resamples, 0), [a for a, _ in pairs])


def _resampled(runs: NDArray[Any], generator: np.random.Generator) -> NDArray[Any]:
    return runs[generator.integers(len(runs), size=(len(runs), _RESAMPLES))]


def _estimate(middle: Any, resamples: NDArray[Any], tasks: list[NDArray[Any]]) -> Estimate:
    if all(len(runs) == 1 for runs in tasks):
        return Estimate(middle, middle * np.nan, middle * np.nan)
    low, high = np.percentile(resamples, [2.5, 97.5], 0)
    return Estimate(middle, low, high)
