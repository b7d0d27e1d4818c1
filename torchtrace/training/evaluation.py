"""Scores a model without touching the training run."""

from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchtrace._nest import map_leaves
from torchtrace.envs import EnvFactory, SingleEnv
from torchtrace.networks import Model
from torchtrace.policies import masked, sample
from torchtrace.spaces import Task, TimeStep
from torchtrace.training.build_model import fixed_policies
from torchtrace.training.config import Config

# Enough to share the cost of a forward pass, without keeping many heavy simulators open.
_ENVS_AT_ONCE = 20


class TrainedPolicy:
    """Acts as a run's model says is best, with its normalisation frozen.

    A prediction run learns no policy, so its target policy acts.
    """

    def __init__(self, config: Config, model: Model, task: Task) -> None:
        self.model, self.task = model, task
        self._fixed = fixed_policies(config, task)[1] if config.agent == "prediction" else None
        self._generator = torch.Generator().manual_seed(config.seed)

    @torch.no_grad()
    def decide(self, timesteps: list[TimeStep]) -> NDArray[Any]:
        """An action for each time step, in the agents' terms: an index from 0, or on a scale of ±1."""
        obs, mask = map_leaves(
            lambda *rows: None if rows[0] is None else torch.as_tensor(np.array(rows)),
            *[(now.obs, now.mask) for now in timesteps],
        )
        if self._fixed is not None:
            noise = torch.empty(len(timesteps), self.task.actions).exponential_(generator=self._generator)
            return sample(self._fixed(noise, mask), noise).numpy()
        device = next(self.model.parameters()).device
        outputs = self.model(map_leaves(lambda leaf: leaf.to(device), obs)).cpu()
        if not self.task.action.categorical:
            return outputs[:, : self.task.actions].numpy()
        return masked(outputs, mask).argmax(-1).numpy()


def episode_returns(
    policy: TrainedPolicy, make_env: EnvFactory, *, episodes: int, max_steps: int, seed: int
) -> list[float]:
    """The returns of episodes, each in a new environment, for at most ``max_steps`` steps."""
    seeds = np.random.SeedSequence([seed, 1]).generate_state(episodes).tolist()
    totals = []
    for start in range(0, episodes, _ENVS_AT_ONCE):
        with ExitStack() as stack:
            batch = seeds[start : start + _ENVS_AT_ONCE]
            envs = [stack.enter_context(closing(SingleEnv(make_env, policy.task))) for _ in batch]
            running = {env: env.reset(seed) for env, seed in zip(envs, batch, strict=True)}
            while running:
                actions = policy.decide(list(running.values()))
                stepped = {env: env.step(action[None]) for env, action in zip(running, actions, strict=True)}
                running = {
                    env: now for env, now in stepped.items() if not env.episodes and env.steps < max_steps
                }
            totals += [env.total_reward for env in envs]
    return totals
