"""Groups a sweep's jobs into populations: jobs that one process makes in turn, with one compiled step."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from torchtrace.training.config import Config
from torchtrace.training.folder import RunFolder

log = logging.getLogger(__name__)

_USUAL_SIZE = 32
# Beside a longer run, tracing its step and starting its job cost next to nothing.
_MOST_STEPS_WORTH_SHARING = 1_000_000
_SECONDS_BETWEEN_LINES = 10


class Member(NamedTuple):
    folder: RunFolder
    config: Config
    has_twin: bool


def populations(members: Sequence[Member], launcher: Any) -> list[list[RunFolder]]:
    """``launcher`` is its config. No result depends on the grouping, so it may suit the number of workers."""
    kinds: dict[Any, list[Member]] = {}
    for member in members:
        kind = member.config.structure(), _size(member, len(members), launcher)
        kinds.setdefault(kind, []).append(member)
    return [
        [member.folder for member in alike[start : start + size]]
        for (_, size), alike in kinds.items()
        for start in range(0, len(alike), size)
    ]


def _size(member: Member, jobs: int, launcher: Any) -> int:
    config = member.config
    if config.population != "auto":
        return config.population
    # On a cluster, jobs in a slow simulator would wait for each other where they could run side by side.
    may_be_slow = "submitit" in launcher._target_ and not member.has_twin
    if may_be_slow or config.steps > _MOST_STEPS_WORTH_SHARING:
        return 1
    if "joblib" not in launcher._target_:
        return _USUAL_SIZE
    import joblib

    return min(_USUAL_SIZE, math.ceil(jobs / joblib.effective_n_jobs(launcher.n_jobs) / 4))


@contextmanager
def showing_progress(folders: Sequence[RunFolder]) -> Iterator[None]:
    """It goes by the folders, and so follows any launcher."""
    started, is_over = time.monotonic(), threading.Event()

    def follow() -> None:
        left = folders
        while not is_over.wait(_SECONDS_BETWEEN_LINES):
            before, left = left, [f for f in left if not (f.summary_file.exists() or f.error_file.exists())]
            if 0 < len(left) < len(before):
                done = len(folders) - len(left)
                wait = tqdm.format_interval((time.monotonic() - started) * len(left) / done)
                log.info("%d of %d jobs done, about %s left.", done, len(folders), wait)

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
