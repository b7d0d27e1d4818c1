"""The one number by which a run is judged."""

from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import torch

from torchtrace.networks import Model
from torchtrace.training.build_model import fixed_policies
from torchtrace.training.evaluation import TrainedPolicy, episode_returns
from torchtrace.training.randomness import borrowed_globals


class Score(NamedTuple):
    name: str
    """Its key in ``summary.json``."""
    tag: str
    measure: Callable[[], float]


def build_score(policy: TrainedPolicy) -> Score:
    """The RMS error for prediction where the true values are known, and otherwise the mean return."""
    config, model, task = policy.config, policy.model, policy.task
    if config.agent == "prediction" and not config.wrappers:
        with closing(policy.make_env()) as env:
            if hasattr(env.unwrapped, "true_values"):
                target = fixed_policies(config, task)[1].weights.double().numpy()
                obs, values = env.unwrapped.true_values(target / target.sum(), config.gamma)
                return Score("rms_error", "eval/rms_error", lambda: _rms_error(model, obs, values))

    def mean_return() -> float:
        with borrowed_globals(config.seed):
            return fmean(episode_returns(policy))

    return Score("eval_return", "eval/return", mean_return)


@torch.no_grad()
def _rms_error(model: Model, obs: object, values: object) -> float:
    estimates = model(torch.as_tensor(obs, device=next(model.parameters()).device))[:, 0].cpu()
    return float((estimates - torch.as_tensor(values)).square().mean().sqrt())
