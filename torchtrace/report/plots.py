"""The report's figures."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from torchtrace.report.groups import Group, label_keys
from torchtrace.report.statistics import Estimate, estimate
from torchtrace.training.folder import safe_name

# Okabe and Ito's palette, which survives colour blindness. Line styles keep equal curves visible.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = ("-", "--", "-.", ":")
_NAMES = {"sigma": "σ", "lam": "λ", "gamma": "γ", "optimizer.name": "optimizer", "net.kind": "net"}
_METRICS = {
    "eval_return": "Final evaluation return",
    "rms_error": "Final RMS error",
    "training_return": "Final training return",
}


def curves(groups: list[Group]) -> Figure:
    """Training return against steps: a line for each value of the first option, a panel for the rest."""
    keys = [key for key in label_keys(groups) if key != "env"]

    def draw(axes: Axes, line: list[Group], style: dict[str, Any]) -> None:
        for group in line:
            middle, low, high = estimate([run.curve for run in group.runs.values()])
            steps = np.linspace(0, group.options["steps"], len(middle) + 1)[1:]
            axes.plot(steps, middle, linewidth=1.5, **style)
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
            axes.set(xlabel="Steps", ylabel="Training return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    return _figure(groups, keys[:1], keys[1:], draw)


def sensitivities(groups: list[Group]) -> dict[str, Figure]:
    """The final score, and the mean training return, against each number that was varied."""
    figures = {}
    for key in label_keys(groups):
        values = {repr(g.label[key]): g.label[key] for g in groups if key in g.label}.values()
        if len(values) > 1 and all(type(value) in (int, float) for value in values):
            others = [other for other in label_keys(groups) if other not in (key, "env")]
            for suffix, final in (("", True), ("_training", False)):
                draw = _against(key, sorted(values), final=final)
                figures[f"sensitivity_{safe_name(key)}{suffix}"] = _figure(
                    groups, others[:1], others[1:], draw
                )
    return figures


def _against(
    key: str, values: list[float], *, final: bool
) -> Callable[[Axes, list[Group], dict[str, Any]], None]:
    def measure(group: Group) -> Estimate:
        return estimate(group.scores if final else group.training_returns)

    def draw(axes: Axes, line: list[Group], style: dict[str, Any]) -> None:
        # Values are evenly spaced, which suits the usual grids, and gives 0 and inf a place.
        shift = 0.04 * ((len(axes.containers) + 1) // 2) * (-1) ** len(axes.containers)
        for group in line:
            if key not in group.label:
                axes.axhline(measure(group).middle, linewidth=1, **style)
        points = sorted((values.index(g.label[key]) + shift, *measure(g)) for g in line if key in g.label)
        if points:
            x, middle, low, high = np.array(points).T
            spread = np.nan_to_num([middle - low, high - middle]).clip(0)
            axes.errorbar(x, middle, spread, marker="o", markersize=4, capsize=3, linewidth=1.5, **style)
        axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
        axes.set(
            xlabel=_NAMES.get(key, key), ylabel=_METRICS[line[0].metric] if final else "Mean training return"
        )

    return draw


def _figure(
    groups: list[Group],
    line_keys: list[str],
    panel_keys: list[str],
    draw: Callable[[Axes, list[Group], dict[str, Any]], None],
) -> Figure:
    panels: dict[tuple[str, str], dict[str, list[Group]]] = {}
    for group in groups:
        title = ", ".join(filter(None, [group.options["env"], _describe(group, panel_keys)]))
        panels.setdefault((title, group.metric), {}).setdefault(_describe(group, line_keys), []).append(group)
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure((max(3.6 * columns, 5), 3 * rows + 0.5), layout="constrained")

    alike: dict[tuple[str, str], Axes] = {}
    for index, ((title, metric), lines) in enumerate(panels.items()):
        task = (next(iter(lines.values()))[0].options["env"], metric)
        axes = figure.add_subplot(rows, columns, index + 1, sharey=alike.get(task))
        alike.setdefault(task, axes)
        for name, line in lines.items():
            number = names.index(name)
            draw(
                axes,
                line,
                {"color": _COLOURS[number % 7], "linestyle": _STYLES[number % 4], "label": f" {name}"},
            )
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25, linewidth=0.5)

    entries = {
        n: h
        for axes in figure.axes
        for h, n in zip(*axes.get_legend_handles_labels(), strict=True)
        if n.strip()
    }
    if entries:
        legend = figure.legend(
            entries.values(),
            entries,
            loc="outside upper center",
            ncols=min(len(entries), columns + 2),
            frameon=False,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _describe(group: Group, keys: list[str]) -> str:
    shown = [(key, group.label[key]) for key in keys if key in group.label]
    return ", ".join(
        str(value) if key == "algo" else f"{_NAMES.get(key, key)} = {value}" for key, value in shown
    )
