"""Plans a multirun: each distinct job once, in a folder of its own, and only if it is not finished."""

import hashlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobStatus

from torchtrace.cli.compose import checked, override_keys, refuse_ignored
from torchtrace.cli.console import command, one_line
from torchtrace.errors import UsageError
from torchtrace.training.config import Config
from torchtrace.training.consistency import check_consistency
from torchtrace.training.folder import RunFolder, safe_name
from torchtrace.training.relevance import CIRCUMSTANCES, identity, ignored_options, refuse_changes

log = logging.getLogger(__name__)


def sweep(sweeper: Any, arguments: list[str]) -> None:
    """Run what is left of the sweep on the launcher of ``sweeper``, Hydra's basic one."""
    overrides = OverridesParser.create(sweeper.hydra_context.config_loader).parse_overrides(arguments)
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    if "resume" in override_keys(arguments) or "out" in swept:
        raise UsageError("resume, out: a sweep takes one out= folder, and resumes by being run again")
    jobs = _distinct_jobs(sweeper, sweeper.split_arguments(overrides, None)[0], swept)
    # More seeds, or another launcher, continue the same sweep.
    defining = sorted(a for a, key in zip(arguments, override_keys(arguments), strict=True) if key != "seed")
    root = Path(jobs[0][1].out or f"runs/sweep-{_digest(defining)}")

    folders = [RunFolder(root / _name(job, config, swept)) for job, config in jobs]
    for folder, (_, config) in zip(folders, jobs, strict=True):
        if folder.config_file.exists():
            refuse_changes(folder.load_config(), config, extend=False, place=folder.path)
    due = []
    for folder, (job, config) in zip(folders, jobs, strict=True):
        if not folder.config_file.exists():
            # Made now, so that a report can list the jobs that never start.
            RunFolder.create(config.model_copy(update={"out": str(folder.path)}))
        if folder.load_summary() is None:
            due.append((folder, [*job, f"out={_quoted(folder.path)}", f"hydra.sweep.dir={_quoted(root)}"]))
    log.info("%d jobs in %s: %d finished, %d to run.", len(jobs), root, len(jobs) - len(due), len(due))

    sweeper.config.hydra.sweep.dir = str(root)
    results = sweeper.launcher.launch([job for _, job in due], initial_job_idx=0) if due else []
    failed = [
        (f, result) for (f, _), result in zip(due, results, strict=True) if result.status == JobStatus.FAILED
    ]
    for folder, result in failed:
        log.error("%s failed: %s", folder.path.name, one_line(result._return_value))
    print(f"Report:  {command('torchtrace-report')} {shlex.quote(str(root))}")
    if failed:
        raise UsageError(f"{len(failed)} of {len(jobs)} jobs failed")


def _distinct_jobs(
    sweeper: Any, product: Sequence[Sequence[str]], swept: set[str]
) -> list[tuple[list[str], Config]]:
    """Drop from each job the options that it would ignore, and then the jobs that have become the same."""
    jobs: dict[str, tuple[list[str], Config]] = {}
    composed: dict[tuple[str, ...], Config] = {}
    unused = set(override_keys(product[0]))
    for job in product:
        keyed = dict(zip(override_keys(job), job, strict=True))
        # Composing is slow, and the seed changes nothing else.
        shared = tuple(text for key, text in keyed.items() if key != "seed")
        if shared not in composed:
            composed[shared] = checked(
                sweeper.hydra_context.config_loader.load_sweep_config(sweeper.config, list(job))
            )
            check_consistency(composed[shared])
        config = (
            composed[shared].changed(seed=keyed["seed"].partition("=")[2])
            if "seed" in keyed
            else composed[shared]
        )
        ignored = ignored_options(config)
        unused &= ignored.keys()
        kept = [text for key, text in keyed.items() if key not in ignored and key != "out"]
        chosen = [
            text
            for key, text in keyed.items()
            if key in swept and key in CIRCUMSTANCES and key not in ignored
        ]
        jobs.setdefault(repr((identity(config), config.seed, chosen)), (kept, config))
    refuse_ignored(config, list(unused))
    return list(jobs.values())


def _name(job: list[str], config: Config, swept: set[str]) -> str:
    parts = [
        text.lstrip("+") for key, text in zip(override_keys(job), job, strict=True) if key in swept - {"seed"}
    ]
    name = ",".join([*parts, f"seed={config.seed}"])
    return name if safe_name(name) == name and len(name) < 200 else f"{safe_name(name)[:200]}-{_digest(name)}"


def _quoted(path: Path) -> str:
    return QuotedString(str(path), Quote.single).with_quotes()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
