"""Shortcuts for tests that build whole runs."""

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
