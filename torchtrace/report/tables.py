"""The report's tables. Names and messages come from users, so they are written as plain text."""

import csv
import re
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from torchtrace.report.groups import Group, Problem, label_keys
from torchtrace.report.methods import Comparison, best_settings
from torchtrace.report.statistics import Estimate, estimate

Row = dict[str, Any]


def markdown(groups: list[Group], problems: list[Problem], comparison: Comparison | None) -> str:
    notes = ["Interquartile means over the finished runs, with 95% bootstrap intervals."]
    if any(len(group.runs) < 10 for group in groups):
        notes.append("From fewer than ten runs, such intervals are too narrow.")
    if any(group.count("failed") for group in groups):
        notes.append("A group with failed runs looks better than it is.")
    parts = ["# Scores", "\n".join(notes), _table(score_rows(groups))]
    best = list(best_settings(groups).values())
    if len(best) < sum(bool(group.runs) for group in groups):
        note = (
            "Each was chosen on these same runs, which flatters it. Run it on new seeds before you quote it."
        )
        parts += ["# Best settings", note, _table(score_rows(best))]
    if comparison:
        aggregates = [{"method": name, **_columns(found)} for name, found in comparison.aggregates.items()]
        wins = [
            {"method": ours, "beats": theirs, **_columns(found, "probability")}
            for (ours, theirs), found in comparison.improvements.items()
        ]
        note = "Methods are at their best settings. In each, 0 is the worst of these runs and 1 the best."
        parts += [f"# Across {len(comparison.tasks)} environments", note, _table(aggregates), _table(wins)]
    if problems:
        parts += ["# Runs that are not counted", _table([problem._asdict() for problem in problems])]
    return "\n\n".join(parts) + "\n"


def score_rows(groups: list[Group]) -> list[Row]:
    keys, rows = label_keys(groups), []
    for group in groups:
        scores = _columns(estimate(group.scores) if group.runs else Estimate(*[np.nan] * 3))
        counts = {
            "finished": len(group.runs),
            **{status: group.count(status) for status in ("failed", "unfinished")},
        }
        rows.append({key: group.label.get(key) for key in keys} | {"metric": group.metric} | scores | counts)
    return rows


def run_rows(groups: list[Group]) -> list[Row]:
    keys, rows = label_keys(groups), []
    for group in groups:
        entries = [(seed, "finished", run.score, run.mean, run.folder) for seed, run in group.runs.items()]
        others = [(seed, problem.status, None, None, problem.run) for seed, problem in group.uncounted]
        for entry in sorted([*entries, *others], key=itemgetter(0)):
            own = dict(zip(("seed", "status", "score", "curve_mean", "folder"), entry, strict=True))
            rows.append({key: group.label.get(key) for key in keys} | {"metric": group.metric} | own)
    return rows


def write_csv(rows: list[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # A spreadsheet would run text that starts like a formula.
        csv.writer(file).writerows(
            [re.sub(r"^(?=[=+\-@\t\r])", "'", cell) if isinstance(cell, str) else cell for cell in line]
            for line in _lines(rows)
        )


def _columns(found: Estimate, name: str = "iqm") -> Row:
    return {
        key: None if np.isnan(value) else float(value)
        for key, value in zip((name, "low", "high"), found, strict=True)
    }


def _lines(rows: list[Row]) -> list[list[Any]]:
    if not rows:
        return []
    return [list(rows[0]), *(["" if cell is None else cell for cell in row.values()] for row in rows)]


def _table(rows: list[Row]) -> str:
    cells = [[_cell(value) for value in line] for line in _lines(rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(value: Any) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
