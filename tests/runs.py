"""Shortcuts for tests that build whole runs."""

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.nn.utils import parameters_to_vector

from torchtrace.cli.compose import load_config
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run


def build(options):
    return Run(load_config(*options.split()))


def train(options, out):
    run = build(f"{options} out={out}")
    return run, run.train(RunFolder.create(run.config))


def advance(run, steps):
    """Step without logging, and return the actions."""
    actions = [run.agent.step(run.envs.reset(0)).copy()]
    while run.envs.steps < steps:
        actions.append(run.agent.step(run.envs.step(actions[-1])).copy())
    return [action.tolist() for action in actions]


def weights(run):
    return parameters_to_vector(run.agent.model.parameters()).detach()


def resume(out, **changes):
    folder = RunFolder(out)
    run = Run(folder.load_config().changed(**changes))
    return run, run.train(folder)


def curves(out):
    """Every scalar in the event files, read raw so that no reader hides a repeated step."""
    found = []
    for file in sorted(out.glob("events.out.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            found += [
                (v.tag, event.step, v.simple_value) for v in event.summary.value if v.HasField("simple_value")
            ]
    return sorted(entry for entry in found if entry[0] != "charts/SPS")


def assert_same_run(first, second):
    assert (first / "episodes.csv").read_bytes() == (second / "episodes.csv").read_bytes()
    assert curves(first) == curves(second)
    models = [torch.load(out / "checkpoint.pt")["agent"]["model"] for out in (first, second)]
    torch.testing.assert_close(*models, rtol=0, atol=0)


class Crash(BaseException):
    """Like a kill, it gives the run no chance to save."""


def crash_and_resume(options, out, at):
    run = build(f"{options} out={out}")
    step = run.agent.step

    def step_until_crash(timestep):
        if run.envs.steps >= at:
            raise Crash
        return step(timestep)

    run.agent.step = step_until_crash
    with pytest.raises(Crash):
        run.train(RunFolder.create(run.config))
    return resume(out)
