"""The training loop."""

import time
from contextlib import closing
from typing import Any

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtrace.envs import SingleEnv, VectorEnvs, describe
from torchtrace.errors import DivergedError
from torchtrace.training.build_agent import build_agent
from torchtrace.training.build_model import build_env_factory
from torchtrace.training.config import Config
from torchtrace.training.folder import RunFolder
from torchtrace.training.logs import Logs
from torchtrace.training.progress import Progress
from torchtrace.training.relevance import effective_options
from torchtrace.training.scores import build_score


class Run:
    """Building a run checks the config against the task, and writes nothing."""

    def __init__(self, config: Config) -> None:
        torch.set_num_threads(config.threads)
        self.config = config
        self.make_env = build_env_factory(config)
        self.task = describe(self.make_env)
        self.agent = build_agent(config, self.task, self.make_env)
        self.score = build_score(config, self.agent.model, self.task, self.make_env)
        self.envs = (
            VectorEnvs(
                self.make_env, self.task, config.num_envs, asynchronous=config.vectorization == "async"
            )
            if config.num_envs > 1
            else SingleEnv(self.make_env, self.task)
        )
        self.seconds = 0.0
        """Spent stepping and logging, without compiling, evaluating or saving."""
        self.actions: Any = None

    def train(self, folder: RunFolder) -> dict[str, Any]:
        """Train to ``config.steps``, and return the summary."""
        config, envs = self.config, self.envs
        evaluate_every = -(-config.steps // config.evaluation.times)
        periods = (config.log_every, evaluate_every, config.checkpoint_every)
        with (
            closing(envs),
            closing(Logs(folder)) as logs,
            closing(Progress(envs.steps, config.steps)) as progress,
            logging_redirect_tqdm(),
        ):
            logs.hyperparameters(effective_options(config), self.score.tag)
            while envs.steps < config.steps:
                log_at, evaluate_at, save_at = (
                    min((envs.steps // period + 1) * period, config.steps) for period in periods
                )
                speed = self._advance(min(log_at, evaluate_at, save_at), logs, progress)
                if envs.steps >= log_at:
                    logs.scalars(envs.steps, {**self.agent.metrics(), "charts/SPS": speed})
                if envs.steps >= evaluate_at:
                    score = self.score.measure()
                    logs.scalars(envs.steps, {self.score.tag: score})
                if envs.steps >= save_at:
                    folder.save_checkpoint(self.state_dict())
        summary = {
            "steps": envs.steps,
            "steps_per_second": envs.steps / self.seconds,
            self.score.name: score,
            "compiled": self.agent.compiled,
            "compile_seconds": self.agent.compile_seconds,
        }
        folder.save_summary(summary)
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {"config": self.config.model_dump(), "agent": self.agent.state_dict()}

    def _advance(self, until: int, logs: Logs, progress: Progress) -> float:
        """Step to ``until``, and return the steps per second."""
        agent, envs = self.agent, self.envs
        start, started = envs.steps, time.perf_counter() - agent.compile_seconds
        try:
            actions = agent.step(envs.reset(self.config.seed)) if self.actions is None else self.actions
            while envs.steps < until:
                actions = agent.step(envs.step(actions))
            self.actions = actions
            agent.check_finite()
        except FloatingPointError as error:
            raise DivergedError(
                f"learning diverged between steps {start:,} and {envs.steps:,}. The likely cause is "
                f"lr={self.config.lr:g} being too large, or a reward or observation that is not finite."
            ) from error
        logs.episodes(envs.episodes)
        progress.update(envs.steps, envs.episodes)
        envs.episodes.clear()
        elapsed = time.perf_counter() - agent.compile_seconds - started
        self.seconds += elapsed
        return (envs.steps - start) / elapsed
