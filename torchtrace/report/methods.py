"""Compares methods: each at its best setting, and across environments (Agarwal et al., 2021)."""

from itertools import permutations
from typing import NamedTuple

import numpy as np

from torchtrace.report.groups import Group, is_number, is_of_the_task, label_keys
from torchtrace.report.statistics import (
    Estimate,
    across_tasks,
    interquartile_mean,
    probability_of_improvement,
)

_NAMES = {
    "sigma": "σ",
    "lam": "λ",
    "gamma": "γ",
    "lr": "step size",
    "optimizer.name": "optimizer",
    "net.kind": "net",
}


class Comparison(NamedTuple):
    tasks: list[str]
    aggregates: dict[str, Estimate]
    """By method, on a scale from each task's worst compared run to its best."""
    improvements: dict[tuple[str, str], Estimate]
    """The probability that a run of the first method beats one of the second."""


def name_of(key: str) -> str:
    return _NAMES.get(key, key)


def describe(group: Group, keys: list[str]) -> str:
    shown = [(key, group.label[key]) for key in keys if key in group.label]
    texts = [(key, f"{value:.4g}" if isinstance(value, float) else str(value)) for key, value in shown]
    return ", ".join(text if key == "algo" else f"{name_of(key)} = {text}" for key, text in texts)


def setting_keys(groups: list[Group]) -> list[str]:
    """The numbers that were varied."""
    keys = [key for key in label_keys(groups) if not is_of_the_task(key)]
    return [key for key in keys if all(is_number(g.label[key]) for g in groups if key in g.label)]


def method_keys(groups: list[Group]) -> list[str]:
    """What is not a number makes a method. In a grid of numbers alone, the first but ``lr`` does."""
    numbers = setting_keys(groups)
    kinds = [key for key in label_keys(groups) if key not in numbers and not is_of_the_task(key)]
    return kinds or [key for key in numbers if key != "lr" and not is_search(groups)][:1]


def is_search(groups: list[Group]) -> bool:
    """Whether the settings were drawn, rather than laid out in a grid."""
    varied = [{group.label.get(key) for group in groups} for key in setting_keys(groups)]
    return len(groups) > 5 and sum(len(values) > len(groups) / 2 for values in varied) > 1


def best_settings(groups: list[Group]) -> dict[tuple[str, str], Group]:
    """By task and method. Fewer failed runs come first, then the final score, and then the curve's mean."""

    def merit(group: Group) -> tuple[float, ...]:
        middles = (interquartile_mean(np.array(values)) for values in (group.scores, group.training_returns))
        return (-group.count("failed"), *(group.sign * float(middle) for middle in middles))

    keys, rivals = method_keys(groups), dict[tuple[str, str], list[Group]]()
    for group in (group for group in groups if group.runs):
        rivals.setdefault((group.task, describe(group, keys) or group.options["algo"]), []).append(group)
    return {cell: max(settings, key=merit) for cell, settings in rivals.items()}


def compare(groups: list[Group]) -> Comparison | None:
    """Over the tasks that every method was run on. A failed run counts as its task's worst."""
    best = best_settings(groups)
    methods = list(dict.fromkeys(method for _, method in best))
    tasks = [
        task for task in dict.fromkeys(task for task, _ in best) if all((task, m) in best for m in methods)
    ]
    tasks = [task for task in tasks if len({best[task, method].metric for method in methods}) == 1]
    if len(methods) < 2 or len(tasks) < 2:
        return None
    scores: dict[str, list[list[float]]] = {method: [] for method in methods}
    for task in tasks:
        signed = {method: best[task, method].sign * np.array(best[task, method].scores) for method in methods}
        low, high = min(map(min, signed.values())), max(map(max, signed.values()))
        for method in methods:
            shares = (signed[method] - low) / (high - low) if high > low else np.ones(len(signed[method]))
            scores[method].append([*shares, *[0.0] * best[task, method].count("failed")])
    aggregates = {method: across_tasks(scores[method]) for method in methods}
    improvements = {
        (a, b): probability_of_improvement(scores[a], scores[b]) for a, b in permutations(methods, 2)
    }
    return Comparison(tasks, aggregates, improvements)
