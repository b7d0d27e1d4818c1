"""Compares the runs under a folder."""

from pathlib import Path

from torchtrace.report import plots, tables
from torchtrace.report.groups import collect

__all__ = ["write_report"]


def write_report(folder: Path, out: Path) -> str:
    """Write the tables and plots, and return the text of ``report.md``."""
    groups, problems = collect(folder)
    out.mkdir(parents=True, exist_ok=True)
    finished = [group for group in groups if group.runs]
    figures = {"curves": plots.curves(finished), **plots.sensitivities(finished)} if finished else {}
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=150)
        figure.savefig(out / f"{name}.pdf")
    tables.write_csv(groups, out / "scores.csv")
    text = tables.markdown(groups, problems)
    (out / "report.md").write_text(text, encoding="utf-8")
    return text
