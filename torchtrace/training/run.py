"""The training loop."""

import logging
import time
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtrace.envs import SingleEnv, VectorEnvs, describe
from torchtrace.errors import DivergedError, UsageError
from torchtrace.training import checkpoint, randomness
from torchtrace.training.build_agent import build_agent
from torchtrace.training.build_model import build_env_factory
from torchtrace.training.config import Config, parse
from torchtrace.training.evaluation import TrainedPolicy
from torchtrace.training.folder import RunFolder
from torchtrace.training.logs import Logs
from torchtrace.training.progress import Progress
from torchtrace.training.relevance import effective_options, refuse_changes
from torchtrace.training.scores import build_score
from torchtrace.training.signals import HeldSignals

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REDRAWS = 0.25


class Run:
    """Building a run checks the config against the task, and writes nothing."""

    def __init__(self, config: Config) -> None:
        torch.set_num_threads(config.threads)
        randomness.seed_globals(config.seed)
        self.config = config
        self.make_env = build_env_factory(config)
        self.task = describe(self.make_env)
        self.agent = build_agent(config, self.task, self.make_env)
        self.score = build_score(TrainedPolicy(config, self.agent.model, self.task, self.make_env))
        self.seconds = 0.0
        """Spent stepping and logging, without compiling, evaluating or saving."""
        self._actions: Any = None
        if "learning_starts" in effective_options(config) and config.steps < config.learning_starts:
            log.warning("Nothing will be learned: steps is below learning_starts=%d.", config.learning_starts)

    @cached_property
    def envs(self) -> SingleEnv | VectorEnvs:
        count, asynchronous = self.config.num_envs, self.config.vectorization == "async"
        if count == 1:
            return SingleEnv(self.make_env, self.task)
        return VectorEnvs(self.make_env, self.task, count, asynchronous=asynchronous)

    def train(self, folder: RunFolder) -> dict[str, Any]:
        """Train to ``config.steps``, from the folder's checkpoint if it has one. Returns the summary."""
        with folder.locked(), closing(self.envs):
            log_sizes = self._restore(folder)
            for outdated in (folder.summary_file, folder.error_file):
                outdated.unlink(missing_ok=True)
            folder.save_config(self.config)
            try:
                with closing(Logs(folder, log_sizes)) as logs:
                    score = self._loop(folder, logs)
            except Exception as error:
                folder.save_error(error)
                raise
            summary = {
                "steps": self.envs.steps,
                "steps_per_second": self.envs.steps / self.seconds,
                self.score.name: score,
                "compiled": self.agent.compiled,
                "compile_seconds": self.agent.compile_seconds,
            }
            folder.save_summary(summary)
        return summary

    def _loop(self, folder: RunFolder, logs: Logs) -> float:
        config, envs, score = self.config, self.envs, None
        logged = (envs.steps, self.seconds)
        periods = (config.log_every, -(-config.steps // config.evaluation.times), config.checkpoint_every)
        logs.hyperparameters(effective_options(config), self.score.tag)
        with (
            closing(Progress(envs.steps, config.steps)) as progress,
            logging_redirect_tqdm(),
            HeldSignals() as held,
        ):
            while envs.steps < config.steps:
                log_at, score_at, save_at = (min((envs.steps // p + 1) * p, config.steps) for p in periods)
                show_at = envs.steps + 1 + int(envs.steps / (self.seconds or 1) * _SECONDS_BETWEEN_REDRAWS)
                self._advance(min(log_at, score_at, save_at, show_at), held.received, logs, progress)
                if envs.steps >= log_at:
                    speed = (envs.steps - logged[0]) / (self.seconds - logged[1])
                    logged = (envs.steps, self.seconds)
                    logs.scalars(envs.steps, {**self.agent.metrics(), "charts/SPS": speed})
                if envs.steps >= score_at:
                    score = self.score.measure()
                    logs.scalars(envs.steps, {self.score.tag: score})
                if envs.steps >= min(save_at, score_at) or held.received:
                    self._save(folder, logs)
                    held.release(f"Stopped and saved at step {envs.steps:,}.")
        return self.score.measure() if score is None else score

    def _advance(self, until: int, stop: list[int], logs: Logs, progress: Progress) -> None:
        """Step to ``until``, or until something arrives in ``stop``."""
        agent, envs, actions = self.agent, self.envs, self._actions
        started = time.perf_counter() - agent.compile_seconds
        try:
            if actions is None:
                actions = agent.step(envs.reset(self.config.seed + (envs.steps << 32)))
            while envs.steps < until and not stop:
                actions = agent.step(envs.step(actions))
            agent.check_finite()
        except Exception as error:
            # A NaN can surface as some other error first, such as an action that makes no sense.
            if isinstance(error, FloatingPointError) or not agent.looks_finite():
                raise DivergedError(
                    f"learning had diverged by step {envs.steps:,}. Most likely "
                    f"lr={self.config.lr:g} is too large, or a reward or observation was not finite."
                ) from error
            raise
        self._actions = actions
        logs.episodes(envs.episodes)
        progress.update(envs.steps, envs.episodes)
        envs.episodes.clear()
        self.seconds += time.perf_counter() - agent.compile_seconds - started

    def _save(self, folder: RunFolder, logs: Logs) -> None:
        state = {
            "config": self.config.model_dump(),
            "agent": self.agent.state_dict(),
            "actions": torch.tensor(self._actions),
            "generators": randomness.global_state(),
            "log_sizes": logs.sizes(),
            "seconds": self.seconds,
        }
        checkpoint.save(folder, state, self.envs.snapshot())

    def _restore(self, folder: RunFolder) -> dict[str, int]:
        """Returns how long the log files were."""
        if not folder.checkpoint_file.exists() and not folder.summary_file.exists():
            if folder.episodes_file.exists():
                log.info("%s stopped before its first checkpoint, so it starts again.", folder.path)
            return {}
        state, episodes = checkpoint.load(folder), folder.episodes_file
        if not episodes.exists() or episodes.stat().st_size < state["log_sizes"][episodes.name]:
            raise UsageError(f"{episodes} is missing, or shorter than it was at the checkpoint")
        refuse_changes(parse(state["config"]), self.config)
        steps = state["agent"]["steps"]
        if self.config.steps < min(steps, state["config"]["steps"]):
            raise UsageError(f"steps: the run has already made {steps:,}")
        environment = checkpoint.load_environment(folder, state)
        log.info("Resuming %s at step %s of %s.", folder.path, f"{steps:,}", f"{self.config.steps:,}")
        self.agent.load_state_dict(state["agent"])
        self.envs.steps, self.seconds = steps, state["seconds"]
        if environment is None:
            log.info("This environment cannot be saved, so its open episode ends here, as at a time limit.")
            self.agent.end_episodes()
        else:
            self.envs.restore(environment)
            self._actions = state["actions"].numpy().copy()
        randomness.restore_globals(state["generators"])
        return state["log_sizes"]
