"""Times calls side by side."""

import timeit
from collections.abc import Callable
from statistics import median


def microseconds(*calls: Callable[[], object], rounds: int = 7) -> list[float]:
    """The median time of each call. They take turns, so that a noisy moment hits all alike."""
    counts = [max(1, round(0.04 / (timeit.timeit(call, number=3) / 3))) for call in calls]
    counts = [
        max(1, round(0.04 * count / timeit.timeit(call, number=count)))
        for call, count in zip(calls, counts, strict=True)
    ]
    times = [
        [timeit.timeit(call, number=n) / n for call, n in zip(calls, counts, strict=True)]
        for _ in range(rounds)
    ]
    return [1e6 * median(column) for column in zip(*times, strict=True)]


def table(header: list[str]) -> None:
    print()
    row(header)
    print("|---" * len(header) + "|")


def row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
