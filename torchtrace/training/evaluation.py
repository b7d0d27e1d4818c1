"""Scores a model without touching the training run."""

import importlib.util
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from torchtrace._nest import map_leaves
from torchtrace.envs import EnvFactory, SingleEnv
from torchtrace.errors import UsageError
from torchtrace.networks import Model
from torchtrace.policies import find_mask, masked, sample
from torchtrace.spaces import Task, TimeStep
from torchtrace.training.build_model import fixed_policies
from torchtrace.training.config import Config

# Enough to share the cost of a forward pass, without keeping many heavy simulators open.
_ENVS_AT_ONCE = 20


class TrainedPolicy:
    """Acts as a run's model says is best, with its normalisation frozen.

    A prediction run learns no policy, so its target policy acts.
    """

    def __init__(self, config: Config, model: Model, task: Task, make_env: EnvFactory) -> None:
        self.config, self.model, self.task, self.make_env = config, model, task, make_env
        self._fixed = fixed_policies(config, task)[1] if config.agent == "prediction" else None

    def __call__(self, obs: Any, info: dict[str, Any] | None = None) -> Any:
        """The action for one observation, ready for ``env.step``. ``info`` may hold the action mask."""
        mask = find_mask(obs, info) if self.task.masked else None
        if self.task.masked and mask is None:
            raise ValueError("this environment masks its actions: call the policy as policy(obs, info)")
        return self.task.env_action(self.decide([TimeStep(obs, mask, 0.0, False, False, False)]))

    @torch.no_grad()
    def decide(self, timesteps: list[TimeStep]) -> NDArray[Any]:
        """An action for each time step, in the agents' terms: an index from 0, or on a scale of ±1."""

        def batch(_: object, *rows: Any) -> Any:
            return torch.as_tensor(np.array(rows))

        obs = map_leaves(batch, self.task.observation, *[now.obs for now in timesteps])
        mask = batch(None, *[now.mask for now in timesteps]) if self.task.masked else None
        if self._fixed is not None:
            noise = torch.empty(len(timesteps), self.task.actions).exponential_()
            return sample(self._fixed(noise, mask), noise).numpy()
        device = next(self.model.parameters()).device
        outputs = self.model(map_leaves(lambda leaf: leaf.to(device), obs)).cpu()
        if not self.task.action.categorical:
            return outputs[:, : self.task.actions].numpy()
        return masked(outputs, mask).argmax(-1).numpy()


def episode_returns(policy: TrainedPolicy) -> list[float]:
    """The returns of the config's evaluation episodes, each in a new environment."""
    episodes, max_steps = policy.config.evaluation.episodes, policy.config.evaluation.max_steps
    seeds = np.random.SeedSequence([policy.config.seed, 1]).generate_state(episodes).tolist()
    totals = []
    for start in range(0, episodes, _ENVS_AT_ONCE):
        with ExitStack() as stack:
            batch = seeds[start : start + _ENVS_AT_ONCE]
            envs = [stack.enter_context(closing(SingleEnv(policy.make_env, policy.task))) for _ in batch]
            running = {env: env.reset(seed) for env, seed in zip(envs, batch, strict=True)}
            while running:
                actions = policy.decide(list(running.values()))
                stepped = {env: env.step(action[None]) for env, action in zip(running, actions, strict=True)}
                running = {
                    env: now for env, now in stepped.items() if not env.episodes and env.steps < max_steps
                }
            totals += [env.total_reward for env in envs]
    return totals


def record_episode(policy: TrainedPolicy, path: Path) -> None:
    """Write a video of one episode, a frame at a time."""
    if not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("--video needs the package imageio-ffmpeg: pip install imageio-ffmpeg")
    import imageio_ffmpeg

    with closing(policy.make_env(render_mode="rgb_array")) as env:
        obs, info = env.reset(seed=policy.config.seed)
        try:
            frame: Any = env.render()
        except (gym.error.Error, NotImplementedError) as error:
            raise UsageError(f"--video: {policy.config.env} cannot draw itself: {error}") from error
        size, rate = frame.shape[1::-1], env.metadata.get("render_fps", 30)
        with closing(
            imageio_ffmpeg.write_frames(path, size, fps=rate, macro_block_size=2, ffmpeg_log_level="error")
        ) as video:
            video.send(None)
            for _ in range(policy.config.evaluation.max_steps):
                video.send(np.ascontiguousarray(frame if frame.dtype == np.uint8 else 255 * frame, np.uint8))
                obs, _, terminated, truncated, info = env.step(policy(obs, info))
                frame = env.render()
                if terminated or truncated:
                    break
