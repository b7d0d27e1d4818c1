"""Scores a model without touching the training run."""

from contextlib import ExitStack, closing

import numpy as np
import torch

from torchtrace._nest import map_leaves
from torchtrace.envs import EnvFactory, SingleEnv
from torchtrace.networks import Model
from torchtrace.policies import masked
from torchtrace.spaces import Task, TimeStep

# Enough to share the cost of a forward pass, without keeping many heavy simulators open.
_ENVS_AT_ONCE = 20


def episode_returns(
    model: Model, task: Task, make_env: EnvFactory, *, episodes: int, max_steps: int, seed: int
) -> list[float]:
    """The returns of acting greedily, each in a new environment, for at most ``max_steps`` steps."""
    seeds = np.random.SeedSequence([seed, 1]).generate_state(episodes).tolist()
    totals = []
    for start in range(0, episodes, _ENVS_AT_ONCE):
        with ExitStack() as stack:
            batch = seeds[start : start + _ENVS_AT_ONCE]
            envs = [stack.enter_context(closing(SingleEnv(make_env, task))) for _ in batch]
            running = {env: env.reset(seed) for env, seed in zip(envs, batch, strict=True)}
            while running:
                actions = greedy_actions(model, list(running.values()))
                stepped = {env: env.step(action[None]) for env, action in zip(running, actions, strict=True)}
                running = {
                    env: now for env, now in stepped.items() if not env.episodes and env.steps < max_steps
                }
            totals += [env.total_reward for env in envs]
    return totals


@torch.no_grad()
def greedy_actions(model: Model, timesteps: list[TimeStep]) -> np.ndarray:
    device = next(model.parameters()).device
    obs, mask = map_leaves(
        lambda *rows: None if rows[0] is None else torch.as_tensor(np.array(rows), device=device),
        *[(now.obs, now.mask) for now in timesteps],
    )
    return masked(model(obs), mask).argmax(-1).numpy(force=True)
