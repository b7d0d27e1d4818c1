"""Lays a figure out in panels, each with a line for each group or series of groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchtrace.report.groups import Group, is_number
from torchtrace.report.methods import describe

# Okabe and Ito's palette, which survives colour blindness. Line styles keep equal curves visible.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = ("-", "--", "-.", ":")

Draw = Callable[[Axes, list[Group], dict[str, Any]], list[float]]
"""Draws one line in a style, and returns its heights."""


def in_panels(groups: list[Group], line_keys: list[str], panel_keys: list[str], draw: Draw) -> Figure:
    panels: dict[tuple[str, str], dict[str, list[Group]]] = {}
    for group in groups:
        metric = group.metric or next((g.metric for g in groups if g.task == group.task and g.metric), "")
        title = "\n".join(filter(None, [group.task.removeprefix("torchtrace/"), describe(group, panel_keys)]))
        panels.setdefault((title, metric), {}).setdefault(describe(group, line_keys), []).append(group)
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    has_one_legend = all(len(lines) == len(names) for lines in panels.values())
    width = 3.8 if has_one_legend else 4.8
    figure = Figure((max(width * columns, 5.5), 3.2 * rows + 0.4), layout="constrained")

    alike: dict[tuple[str, str], tuple[Axes, list[float]]] = {}
    for index, ((title, metric), lines) in enumerate(panels.items()):
        firsts = [line[0] for line in lines.values()]
        shared = alike.get((firsts[0].task, metric))
        axes = figure.add_subplot(rows, columns, index + 1, sharey=shared and shared[0])
        heights = alike.setdefault((firsts[0].task, metric), (axes, []))[1]
        is_ordered = len(lines) > 3 and all(
            is_number(g.label[k]) for g in firsts for k in line_keys if k in g.label
        )
        for number, (name, line) in enumerate(lines.items()):
            place = names.index(name) if len(names) <= len(COLOURS) else number
            style: dict[str, Any] = {
                "color": COLOURS[place % len(COLOURS)],
                "linestyle": _STYLES[place % len(_STYLES)],
            }
            if is_ordered:
                style = {"color": colormaps["viridis"](0.9 * number / (len(lines) - 1))}
            heights += draw(axes, line, style | {"label": f" {name}"})
        axes.set_title(title, fontsize=10, parse_math=False)
        tidy(axes)
        if not has_one_legend:
            _legend(axes, axes, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    for (task, metric), (axes, heights) in alike.items():
        if any(g.sign < 0 for g in groups if (g.task, g.metric) == (task, metric)):
            _leave_out_divergence(axes, heights)
    if has_one_legend:
        _legend(figure, figure.axes[0], loc="outside upper center", ncols=min(len(names), columns + 2))
    return figure


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.5)


def _leave_out_divergence(axes: Axes, heights: list[float]) -> None:
    """An error has no upper bound, so one that blew up would flatten the rest. Its line leaves at the top."""
    finite = np.array(heights)[np.isfinite(heights)]
    kept = finite[finite <= 8 * np.median(finite)] if len(finite) else finite
    if 0 < len(kept) < len(finite):
        margin = 0.08 * (np.ptp(kept) or kept.max())
        axes.set_ylim(max(kept.min() - margin, 0), kept.max() + margin)


def _legend(holder: Any, axes: Axes, **options: Any) -> None:
    entries = {
        name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True) if name.strip()
    }
    if entries:
        for text in holder.legend(entries.values(), entries, frameon=False, **options).get_texts():
            text.set_parse_math(False)
