"""Reads a run's curves."""

import struct
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from torchtrace.training.folder import EVENTS, RunFolder

TRAINING_RETURN = "charts/episodic_return"
BINS = 25


def read_curve(folder: RunFolder, tag: str, steps: int, last_step: int) -> NDArray[Any]:
    """The mean of what was logged in each of some equal spans of ``steps``; NaN where nothing was."""
    step, value = logged(folder, tag)
    is_kept = step <= last_step  # the rest are of an unfinished extension
    bins = np.minimum((step[is_kept] - 1) * BINS // steps, BINS - 1).astype(int)
    counts, sums = np.bincount(bins, minlength=BINS), np.bincount(bins, value[is_kept], BINS)
    means = np.divide(sums, counts, out=np.full(BINS, np.nan), where=counts > 0)
    if tag == TRAINING_RETURN or tag.startswith(("charts/episodic", "info/")):
        # Episodes end at other steps in each run, so a span in which none does repeats the one before.
        return means[np.maximum.accumulate(np.arange(BINS) * (counts > 0))]
    return means


def logged(folder: RunFolder, tag: str) -> NDArray[Any]:
    """The steps, and the values."""
    return _episodes(folder) if tag == TRAINING_RETURN else _scalars(folder, tag)


def logged_tags(folder: RunFolder) -> set[str]:
    return {
        value.tag
        for event in _events(folder, b"")
        for value in event.summary.value
        if value.HasField("simple_value")
    }


def _episodes(folder: RunFolder) -> NDArray[Any]:
    with warnings.catch_warnings(action="ignore"):  # a continuing task has no rows
        return np.loadtxt(folder.episodes_file, delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2).T


def _scalars(folder: RunFolder, tag: str) -> NDArray[Any]:
    events = _events(folder, tag.encode())
    rows = [(event.step, v.simple_value) for event in events for v in event.summary.value if v.tag == tag]
    return np.array(rows).reshape(-1, 2).T


def _events(folder: RunFolder, containing: bytes) -> list[Any]:
    """TensorBoard's own reader checks each record's checksum in Python, which takes minutes for a study."""
    events = []
    for file in sorted(folder.path.glob(EVENTS)):
        data, start = file.read_bytes(), 0
        while start + 12 <= len(data):
            end = start + 12 + struct.unpack_from("<Q", data, start)[0]
            if end <= len(data) and data.find(containing, start + 12, end) >= 0:
                events.append(Event.FromString(data[start + 12 : end]))
            start = end + 4
    return events
