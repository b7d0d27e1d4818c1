"""The report's tables. Names and messages come from users, so they are written as plain text."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchtrace.report.groups import Group, Problem, label_keys
from torchtrace.report.statistics import estimate


def markdown(groups: list[Group], problems: list[Problem]) -> str:
    notes = ["Interquartile means over the finished runs, with 95% bootstrap intervals."]
    if any(len(group.runs) < 10 for group in groups):
        notes.append("From fewer than ten runs, such intervals are too narrow.")
    if any(group.failed for group in groups):
        notes.append("A group with failed runs looks better than it is.")
    text = "\n".join(["# Scores", "", *notes, "", _table(_rows(groups))])
    if problems:
        text += "\n# Runs that are not counted\n\n" + _table([Problem._fields, *problems])
    return text


def write_csv(groups: list[Group], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # A spreadsheet would run text that starts like a formula.
        csv.writer(file).writerows(
            [re.sub(r"^(?=[=+\-@\t\r])", "'", cell) if isinstance(cell, str) else cell for cell in row]
            for row in _rows(groups)
        )


def _rows(groups: list[Group]) -> list[Sequence[Any]]:
    keys = label_keys(groups)
    rows: list[Sequence[Any]] = [[*keys, "metric", "iqm", "low", "high", "finished", "failed", "unfinished"]]
    for group in groups:
        numbers = estimate(group.scores) if group.runs else [np.nan] * 3
        scores = ["" if np.isnan(number) else float(number) for number in numbers]
        labels = [group.label.get(key, "") for key in keys]
        rows.append([*labels, group.metric, *scores, len(group.runs), group.failed, group.unfinished])
    return rows


def _table(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in cells)


def _cell(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
