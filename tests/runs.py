"""Shortcuts for tests that build whole runs."""

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.nn.utils import parameters_to_vector

from torchtrace.cli.reading import load_config
from torchtrace.training import checkpoint
from torchtrace.training.folder import RunFolder
from torchtrace.training.run import Run


def build(options):
    """A test that gives no length makes only a few steps, which are not worth compiling."""
    options = options if "steps=" in options.replace("_steps=", "") else f"compile=eager {options}"
    return Run(load_config(*options.split()))


def train(options, out):
    run = build(f"{options} out={out}")
    return run, run.train()


def start(options):
    """A run with its environments open, to be stepped by hand."""
    run = build(options)
    run.open_envs()
    return run


def advance(run, steps):
    """Step without logging, and return the actions."""
    if not run.envs.is_open:
        run.open_envs()
    actions = []
    while run.envs.steps < steps:
        run.advance(run.envs.steps + 1)
        actions.append(run.learner.actions.tolist())
    return actions


def state(run):
    return run.learner.state.agent


def weights(run):
    return parameters_to_vector(state(run).weights.values())


def values(run, obs):
    return run.policy().model(torch.as_tensor(obs)).detach()


def resume(out, **changes):
    folder = RunFolder(out)
    run = Run(folder.load_latest_config().changed(**changes), folder)
    return run, run.train()


def saved_state(out):
    return checkpoint.load(out)["learner"]["state"]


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
    torch.testing.assert_close(
        *(saved_state(out)["agent"]["weights"] for out in (first, second)), rtol=0, atol=0
    )


class Crash(BaseException):
    """Like a kill, it gives the run no chance to save."""


def crash_and_resume(options, out, at):
    run = build(f"{options} out={out}")
    advance = run.advance

    def advance_until_crash(until, stop):
        advance(min(until, at), stop)
        if run.envs.steps >= at:
            raise Crash

    run.advance = advance_until_crash
    with pytest.raises(Crash):
        run.train()
    return resume(out)


def episode(run, seed):
    """Play one episode in one environment. Returns each time step, and the action chosen for it."""
    steps = []
    run.envs.reset(seed)
    while True:
        run.learner.step()
        now = run.envs.timestep
        copies = (None if part is None else torch.tensor(part) for part in now)
        steps.append((type(now)(*copies), run.learner.actions.item()))
        if now.terminated or now.truncated:
            return steps
        run.envs.step(run.learner.actions)
