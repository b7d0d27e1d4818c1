"""Brings back the policy that a run learned."""

from pathlib import Path

from torchtrace.envs import describe
from torchtrace.training import checkpoint
from torchtrace.training.build_model import build_env_factory, build_model
from torchtrace.training.config import parse
from torchtrace.training.evaluation import TrainedPolicy
from torchtrace.training.folder import RunFolder
from torchtrace.training.randomness import borrowed_globals


def load_policy(run: Path | str) -> TrainedPolicy:
    """The policy in a run's checkpoint, on the CPU, with its normalisation: ``action = policy(obs, info)``.

    ``policy.make_env()`` builds the run's environment, and ``policy.model`` is the ``nn.Module``.
    """
    state = checkpoint.load(RunFolder(run))
    config = parse(state["config"])
    with borrowed_globals(config.seed):
        make_env = build_env_factory(config)
        task = describe(make_env)
        model = build_model(config, task, make_env)
    model.load_state_dict(state["agent"]["model"])
    return TrainedPolicy(config, model.eval(), task, make_env)
