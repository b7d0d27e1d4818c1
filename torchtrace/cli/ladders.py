"""``torchtrace-ladders``: scores one agent, with one setting, on bsuite's tasks of credit and memory."""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from torchtrace.cli.arguments import split
from torchtrace.cli.console import plain_errors, prepare
from torchtrace.cli.reading import load_config
from torchtrace.errors import UsageError
from torchtrace.report.curves import TRAINING_RETURN, logged
from torchtrace.runtime import Shelf
from torchtrace.training.config import refuse_changes
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run

RUNGS = (*range(1, 11), 12, 14, 17, 20, 25, *range(30, 101, 10))


class Ladder(NamedTuple):
    env: str
    rungs: dict[int, tuple[dict[str, Any], int]]
    """For each rung: the environment's arguments, and the steps of all its episodes."""
    tag: str
    """Its mean over a run's training episodes is the rung's result."""
    score: Callable[[list[float]], float]


LADDERS = {
    "umbrella_length": Ladder(
        "Umbrella",
        {n: ({"length": n}, 10_000 * n) for n in RUNGS},
        "info/wrong",
        lambda shares: fmean(share < 0.25 for share in shares),
    ),
    "umbrella_distract": Ladder(
        "Umbrella",
        {n: ({"length": 20, "distractors": n}, 10_000 * 20) for n in RUNGS},
        "info/wrong",
        lambda shares: fmean(share < 0.25 for share in shares),
    ),
    "discounting_chain": Ladder(
        "DiscountingChain",
        {n: ({"best": n % 5}, 1000 * 100) for n in range(20)},
        TRAINING_RETURN,
        lambda returns: min(max(1 - 10 * (1.1 - fmean(returns)), 0), 1),
    ),
    "memory_length": Ladder(
        "MemoryChain",
        {n: ({"length": n}, 10_000 * (n + 1)) for n in RUNGS},
        TRAINING_RETURN,
        lambda returns: fmean((1 - each) / 2 < 0.375 for each in returns),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Score an agent on bsuite's credit and memory ladders.")
    parser.add_argument("folder", type=Path, help="for the runs; give it again to go on")
    parser.add_argument("options", nargs="*", metavar="KEY=VALUE", help="as for torchtrace-train")
    parser.add_argument("--only", action="append", choices=LADDERS, help="a ladder (default: all)")
    arguments = parser.parse_intermixed_args()
    prepare()
    with plain_errors():
        if "=" in arguments.folder.name:
            raise UsageError(f"{arguments.folder}: give the folder for the runs before the options")
        for line in arguments.options:
            _, key, value = split(line)
            if "=" not in line:
                raise UsageError(f"{line}: write an option as KEY=VALUE, and a ladder as --only NAME")
            if key == "seed" and not value.isdigit():
                raise UsageError("seed: give one number; for another, run the ladders in another folder")
            if key.startswith(("env", "steps", "out", "resume")):
                raise UsageError(f"{key}: is set by the ladders")
        shelf = Shelf()
        for name in arguments.only or LADDERS:
            ladder = LADDERS[name]
            results = {
                n: _climb(ladder, n, arguments.folder / name, arguments.options, shelf) for n in ladder.rungs
            }
            rungs = " ".join(f"{n}:{result:.2f}" for n, result in results.items())
            print(
                f"{name} {ladder.score(list(results.values())):.2f}\n  {ladder.tag} by rung: {rungs}",
                flush=True,
            )


def _climb(ladder: Ladder, rung: int, root: Path, options: list[str], shelf: Shelf) -> float:
    (kwargs, steps), folder = ladder.rungs[rung], RunFolder(root / str(rung))
    # The rungs of a ladder share one compiled step, so it pays even for the shortest.
    config = load_config("compile=true", "evaluation.episodes=0", *options).changed(
        env=f"torchtrace/{ladder.env}-v0", env_kwargs=kwargs, steps=steps, out=str(folder)
    )
    config = config.changed(
        seed=1000 * config.seed + rung, log_info=["wrong"] if "info" in ladder.tag else []
    )
    if folder.config_file.exists():
        refuse_changes(folder.load_config(), config, extend=False, place=folder.path)
    Run(config, folder if folder.config_file.exists() else None, shelf).train()
    return float(logged(folder, ladder.tag)[1].mean())
