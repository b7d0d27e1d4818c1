"""Compares the runs under a folder."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from torchtrace.report import plots, tables
from torchtrace.report.groups import collect
from torchtrace.report.methods import compare

__all__ = ["Report", "write_report"]


class Report(NamedTuple):
    text: str
    """That of ``report.md``."""
    scores: list[dict[str, Any]]
    """A row for each setting, ready for a data frame."""
    runs: list[dict[str, Any]]
    """A row for each seed."""
    figures: dict[str, Figure]
    folder: Path


def write_report(folder: Path | str, out: Path | str | None = None, metric: str | None = None) -> Report:
    """Write the tables and figures to ``out``, by default ``folder/report``.

    Args:
        metric: a logged tag, such as ``"losses/td_error"``, to report in place of the runs' own scores.
    """
    folder = Path(folder).expanduser()
    groups, problems = collect(folder, metric)
    out, comparison = Path(out or folder / "report").expanduser(), compare(groups)
    text, figures = tables.markdown(groups, problems, comparison), plots.figures(groups, comparison)
    report = Report(text, tables.score_rows(groups), tables.run_rows(groups), figures, out)
    out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=150)
        figure.savefig(out / f"{name}.pdf")
    tables.write_csv(report.scores, out / "scores.csv")
    tables.write_csv(report.runs, out / "runs.csv")
    (out / "report.md").write_text(text, encoding="utf-8")
    return report
