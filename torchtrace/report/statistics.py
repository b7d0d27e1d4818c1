"""The interquartile mean, with a bootstrap interval (Agarwal et al., 2021)."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 2000


class Estimate(NamedTuple):
    middle: Any
    low: Any
    high: Any


def interquartile_mean(values: NDArray[Any]) -> NDArray[Any]:
    """The mean along the first axis, without the lowest and highest quarter (rounded down)."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def estimate(values: ArrayLike) -> Estimate:
    """Over runs, on the first axis, with a 95% percentile interval. One run gives no interval."""
    runs = np.asarray(values, float)
    middle = interquartile_mean(runs)
    if len(runs) == 1:
        return Estimate(middle, middle * np.nan, middle * np.nan)
    resamples = runs[np.random.default_rng(0).integers(len(runs), size=(len(runs), _RESAMPLES))]
    low, high = np.percentile(interquartile_mean(resamples), [2.5, 97.5], 0)
    return Estimate(middle, low, high)
