"""The report's figures."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from torchtrace.report.groups import Group, is_of_the_task, label_keys
from torchtrace.report.methods import (
    Comparison,
    best_settings,
    describe,
    is_search,
    method_keys,
    name_of,
    setting_keys,
)
from torchtrace.report.panels import COLOURS, Draw, in_panels, tidy
from torchtrace.report.statistics import Estimate, estimate
from torchtrace.training.folder import safe_name

_MEASURES = {
    "eval_return": "evaluation return",
    "training_return": "training return",
    "charts/episodic_return": "training return",
    "reward_rate": "Reward rate",
    "charts/reward_rate": "Training reward rate",
    "rms_error": "RMS error",
    "eval/rms_error": "RMS error",
    "losses/td_error": "TD error",
}
_MOST_PANELS = 18
_MOST_TICKS = 9


def figures(groups: list[Group], comparison: Comparison | None) -> dict[str, Figure]:
    finished = [group for group in groups if group.runs]
    if not finished:
        return {}
    keys, best = _own_keys(groups), list(best_settings(groups).values())
    found = {"curves": in_panels(best, method_keys(groups), [], _curve)}
    if len(best) < len(finished) and not is_search(groups) and _panels(finished, keys[1:]) <= _MOST_PANELS:
        found = {"curves": in_panels(finished, keys[:1], keys[1:], _curve), "best": found["curves"]}
    for key in setting_keys(groups):
        found |= _sensitivities(groups, key)
    return found | ({"aggregate": _aggregate(comparison)} if comparison else {})


def _curve(axes: Axes, line: list[Group], style: dict[str, Any]) -> list[float]:
    heights = []
    for group in line:
        middle, low, high = estimate([run.curve for run in group.runs.values()])
        steps, logged = np.linspace(0, group.options["steps"], len(middle) + 1)[1:], ~np.isnan(middle)
        axes.plot(
            steps[logged], middle[logged], linewidth=1.5, marker="o" if logged.sum() == 1 else "", **style
        )
        axes.fill_between(
            steps[logged], low[logged], high[logged], color=style["color"], alpha=0.15, linewidth=0
        )
        measure = _MEASURES.get(group.curve_tag)
        axes.set_ylabel(measure[0].upper() + measure[1:] if measure else group.curve_tag, parse_math=False)
        heights += middle.tolist()
    axes.set_xlabel("Steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return heights


def _sensitivities(groups: list[Group], key: str) -> dict[str, Figure]:
    """The final score, and the curve's mean, against a number. For ``lr``, n or λ makes the lines."""
    values = sorted({group.label[key] for group in groups if key in group.label})
    others = [other for other in _own_keys(groups) if other != key]
    if is_search(groups):
        others = method_keys(groups)
    lines = [other for other in others if key == "lr" and other in ("n", "lam")] or others[:1]
    panels = [other for other in others if other not in lines]
    # A method that lacks the number is a level line beside those that have it, and is otherwise left out.
    having = {(group.task, describe(group, panels)) for group in groups if key in group.label and group.runs}
    groups, dots = [g for g in groups if (g.task, describe(g, panels)) in having], is_search(groups)
    if len(values) < 2 or not 0 < len(having) <= _MOST_PANELS:
        return {}
    return {
        f"sensitivity_{safe_name(key)}{suffix}": in_panels(
            groups, lines, panels, _against(key, values, final, dots)
        )
        for suffix, final in (("", True), ("_training", False))
    }


def _against(key: str, values: list[float], final: bool, dots: bool) -> Draw:
    # An infinite n has no place on a true scale, and nor has 0 beside values that span orders of magnitude.
    positive = [value for value in values if value > 0]
    is_wide = (
        len(positive) > 2 and positive[-1] >= 8 * positive[0] and np.median(positive) < 0.4 * positive[-1]
    )
    is_even = np.isinf(values[-1]) or (is_wide and values[0] <= 0)

    def measure(group: Group) -> Estimate:
        """A setting with a failed run gets no point, since the runs that are left would flatter it."""
        if group.count("failed") or not group.runs:
            return Estimate(np.nan, np.nan, np.nan)
        return estimate(group.scores if final else group.training_returns)

    def draw(axes: Axes, line: list[Group], style: dict[str, Any]) -> list[float]:
        for group in (group for group in line if key not in group.label):
            axes.axhline(measure(group).middle, linewidth=1, **style)
        line = sorted((group for group in line if key in group.label), key=lambda group: group.label[key])
        x = np.array([values.index(group.label[key]) if is_even else group.label[key] for group in line])
        middle, low, high = np.array([measure(group) for group in line]).reshape(-1, 3).T
        if line:
            axes.plot(x, middle, marker="o", markersize=3.5, linewidth=0 if dots else 1.5, **style)
            axes.vlines(x, low, high, color=style["color"], linewidth=1, alpha=0.6)
            failed = x[[bool(group.count("failed")) for group in line]]
            edge = float(any(group.sign < 0 for group in line))
            where = dict(transform=axes.get_xaxis_transform(), clip_on=False, in_layout=False)
            axes.plot(failed, np.full(len(failed), edge), "x", color=style["color"], **where)  # type: ignore[arg-type]
        axes.set_xscale("log" if is_wide and not is_even else "linear")
        if is_even or (len(values) <= _MOST_TICKS and is_wide):
            axes.set_xticks(range(len(values)) if is_even else values, [f"{value:g}" for value in values])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.tick_params("x", labelsize=8)
        axes.set_xlabel("Step size" if key == "lr" else name_of(key), parse_math=False)
        for group in (group for group in line if group.runs):
            shown = group.metric if final else group.curve_tag
            axes.set_ylabel(f"{'Final' if final else 'Mean'} {_MEASURES.get(shown, shown)}", parse_math=False)
        return middle.tolist()

    return draw


def _aggregate(comparison: Comparison) -> Figure:
    ranked = sorted(comparison.aggregates, key=lambda method: -comparison.aggregates[method].middle)
    pairs = {f"{ranked[0]} > {other}": comparison.improvements[ranked[0], other] for other in ranked[1:]}
    figure = Figure((9, 1.2 + 0.4 * len(ranked)), layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes, rows in ((left, {method: comparison.aggregates[method] for method in ranked}), (right, pairs)):
        middle, low, high = np.array(list(rows.values())).T
        axes.hlines(range(len(rows)), low, high, color=COLOURS[0], linewidth=7, alpha=0.3)
        axes.plot(middle, range(len(rows)), "o", color=COLOURS[0])
        axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
        axes.set(xlim=(-0.02, 1.02), ylim=(len(rows) - 0.5, -0.5))
        tidy(axes)
    right.axvline(0.5, color="black", linewidth=0.8)
    left.set_xlabel(f"Normalised score over {len(comparison.tasks)} environments (IQM)")
    right.set_xlabel("Probability of improvement")
    return figure


def _own_keys(groups: list[Group]) -> list[str]:
    return [key for key in label_keys(groups) if not is_of_the_task(key)]


def _panels(groups: list[Group], keys: list[str]) -> int:
    return len({(group.task, describe(group, keys)) for group in groups})
