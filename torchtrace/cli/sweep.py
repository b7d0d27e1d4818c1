"""Plans a multirun: each distinct job once, in a folder of its own, and only if it is not finished."""

import hashlib
import logging
import shlex
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobStatus

from torchtrace._randomness import borrowed_globals
from torchtrace.cli.arguments import as_typed, quoted, split
from torchtrace.cli.console import command, one_line
from torchtrace.cli.layers import ConfigFiles
from torchtrace.cli.populations import Member, populations, showing_progress
from torchtrace.cli.reading import Request, read_overrides
from torchtrace.errors import UsageError
from torchtrace.options import INCIDENTAL
from torchtrace.spaces import Task
from torchtrace.training.building import choose_twins, describe_task, env_factory
from torchtrace.training.config import Config, refuse_changes
from torchtrace.training.folder import RunFolder, safe_name

log = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    config: Config
    task: Task | None
    has_twin: bool


def sweep(sweeper: Any, arguments: list[str]) -> None:
    """Run what is left of the sweep on the launcher of ``sweeper``, Hydra's basic one."""
    arguments = list(map(as_typed, arguments))
    overrides = OverridesParser.create(sweeper.hydra_context.config_loader).parse_overrides(arguments)
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    files = ConfigFiles.of_launch(sweeper.config.hydra)
    jobs = _distinct_jobs(
        files, [job for batch in sweeper.split_arguments(overrides, None) for job in batch], swept
    )
    # More seeds, or another launcher, continue the same sweep.
    defining = sorted(line for line in arguments if split(line)[1] != "seed")
    root = Path(jobs[0].config.out or f"runs/sweep-{_digest(defining)}").expanduser()
    due = _prepare_folders(jobs, root)
    log.info("%d jobs in %s: %d finished, %d to run.", len(jobs), root, len(jobs) - len(due), len(due))

    sweeper.config.hydra.sweep.dir = str(root)
    for member in due:
        member.folder.error_file.unlink(missing_ok=True)
    with showing_progress([member.folder for member in due]):
        failures = _launch(sweeper.launcher, populations(due, sweeper.config.hydra.launcher), root)
    for folder, cause in failures:
        log.error("%s failed: %s", folder.path.name, one_line(cause))
    print(f"Report:  {command('torchtrace-report')} {shlex.quote(str(root))}")
    if failures:
        raise UsageError(f"{len(failures)} of {len(jobs)} jobs failed")


def trial_folder(config: Config) -> RunFolder | None:
    """Under ``out``, and named for its options, so that a trial that comes up again is not run again."""
    if config.out is None:
        return None
    folder = RunFolder(Path(config.out, f"trial-{_digest((config.identity(), config.seed))}"))
    return (
        folder
        if folder.config_file.exists()
        else RunFolder.create(config.model_copy(update={"out": str(folder)}))
    )


def _distinct_jobs(files: ConfigFiles, product: Sequence[Sequence[str]], swept: set[str]) -> list[Job]:
    """An option applies to the jobs that use it. Those that are then the same become one."""
    jobs: dict[str, Job] = {}
    requests: dict[tuple[str, ...], Request] = {}
    tasks: dict[str, tuple[Task | None, bool]] = {}
    in_vain: set[str] | None = None
    for lines in product:
        keyed = {split(line)[1]: line for line in lines}
        # Reading is slow, and the seed changes nothing else.
        shared = tuple(line for key, line in keyed.items() if key != "seed")
        if shared not in requests or requests[shared].has_references:
            requests[shared] = read_overrides(files, lines)
        config = requests[shared].config
        if requests[shared].folder or "out" in swept:
            raise UsageError("resume, out: a sweep takes one out= folder, and resumes by being run again")
        env = repr((config.env, config.env_kwargs, config.wrappers, config.device))
        task, has_twin = tasks[env] = tasks[env] if env in tasks else _task(config)
        config = config.changed(task, seed=split(keyed["seed"])[2] if "seed" in keyed else config.seed)
        ignored = config.given_in_vain()
        in_vain = ignored if in_vain is None else in_vain & ignored
        varied = [key for key in keyed if key in swept - ignored - {"seed"}]
        name = ",".join([*(keyed[key].lstrip("+") for key in varied), f"seed={config.seed}"])
        circumstances = [keyed[key] for key in varied if key in config.marked(INCIDENTAL)]
        jobs.setdefault(
            repr((config.identity(), config.seed, circumstances)), Job(_safe(name), config, task, has_twin)
        )
    if not jobs:
        raise UsageError("the sweep has no jobs: one of its ranges or choices is empty")
    if len({job.config.out for job in jobs.values()}) > 1:
        raise UsageError("out: a sweep takes one folder, and names its jobs' folders by itself")
    config.refuse(in_vain or ())
    return list(jobs.values())


def _task(config: Config) -> tuple[Task | None, bool]:
    """And whether it has a twin. None if it cannot be made here: its jobs will say why, and stop no other."""
    with suppress(Exception), borrowed_globals(0), closing(env_factory(config)()) as env:
        task = describe_task(config, env)
        return task, choose_twins(config, env, task, torch.device("cpu"), required=False) is not None
    return None, False


def _prepare_folders(jobs: list[Job], root: Path) -> list[Member]:
    """Returns the unfinished ones. All are made now, so that a report can list any that never start."""
    folders = [RunFolder(root / job.name) for job in jobs]
    for folder, (_, config, task, _) in zip(folders, jobs, strict=True):
        if folder.config_file.exists():
            saved = folder.load_config().changed(task)
            refuse_changes(saved, config, extend=folder.was_extended_from(config), place=folder.path)
    due = []
    for folder, (_, config, _, has_twin) in zip(folders, jobs, strict=True):
        if not folder.config_file.exists():
            RunFolder.create(config.model_copy(update={"out": str(folder.path)}))
        elif folder.load_summary() is None:
            with suppress(UsageError), folder.locked():  # if it is still going, its job says so
                folder.save_config(config.changed(steps=folder.load_config().steps))
        if folder.load_summary() is None:
            due.append(Member(folder, config, has_twin))
    return due


def _launch(launcher: Any, groups: list[list[RunFolder]], root: Path) -> list[tuple[RunFolder, object]]:
    """A job that dies takes joblib's whole pool with it. Those that were going then run alone, to find it."""
    groups = [group for group in groups if group]
    folders = [folder for group in groups for folder in group]
    jobs = [
        [
            f"++planned=[{','.join(quoted(folder.path) for folder in group)}]",
            f"hydra.sweep.dir={quoted(root)}",
        ]
        for group in groups
    ]
    failures: list[tuple[RunFolder, object]] = []
    try:
        for group, result in zip(
            groups, launcher.launch(jobs, initial_job_idx=0) if jobs else [], strict=True
        ):
            if result.status == JobStatus.FAILED:
                failures += [(folder, result._return_value) for folder in group if not folder.load_summary()]
            else:
                failures += [(RunFolder(path), cause) for path, cause in result.return_value.items()]
        return failures
    except BrokenProcessPool:
        if len(folders) == 1:
            death = ChildProcessError("its process died, as from a segmentation fault or a lack of memory")
            folders[0].save_error(death)
            return [(folders[0], death)]
    failures = [(f, f.error_file.read_text(encoding="utf-8")) for f in folders if f.error_file.exists()]
    left = [folder for folder in folders if not folder.error_file.exists() and folder.load_summary() is None]
    suspects = [folder for folder in left if folder.episodes_file.exists()] or left[:1]
    for suspect in suspects:
        failures += _launch(launcher, [[suspect]], root)
    others = set(left) - set(suspects)
    return failures + _launch(launcher, [[f for f in group if f in others] for group in groups], root)


def _safe(name: str) -> str:
    return name if safe_name(name) == name and len(name) < 200 else f"{safe_name(name)[:200]}-{_digest(name)}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
