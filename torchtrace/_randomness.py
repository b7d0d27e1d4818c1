"""The global generators. Our parts own theirs, but users' environments and networks draw on these."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seeds(seed: int, purpose: int, count: int = 1) -> list[int]:
    """Unrelated positions for ``Random``."""
    return (np.random.SeedSequence([seed, purpose]).generate_state(count, np.uint64) >> 2).tolist()


def global_state() -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def restore_globals(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    """Seed the generators for a while, and then put them back as they were."""
    state = global_state()
    seed_globals(seed)
    try:
        yield
    finally:
        restore_globals(state)
