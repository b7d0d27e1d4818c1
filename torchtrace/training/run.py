"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from torchtrace import _randomness
from torchtrace._arrays import find_device
from torchtrace._signals import HeldSignals
from torchtrace.envs.group import EnvGroup
from torchtrace.envs.independence import check_independence
from torchtrace.envs.intake import Intake
from torchtrace.envs.make import Env
from torchtrace.envs.runner import Runner
from torchtrace.envs.tensor_group import TensorGroup
from torchtrace.errors import DivergedError, UsageError
from torchtrace.options import is_path
from torchtrace.runtime import Shelf
from torchtrace.training import checkpoint
from torchtrace.training.building import build_agent, choose_twins, describe_task, env_factory
from torchtrace.training.config import Config, parse, refuse_changes
from torchtrace.training.evaluation import Judge, Score, true_values
from torchtrace.training.folder import RunFolder
from torchtrace.training.learner import Learner
from torchtrace.training.loading import load_start
from torchtrace.training.logs import Logs, rewind
from torchtrace.training.policy import Model, TrainedPolicy
from torchtrace.training.tensor_envs import InnerEnvs

log = logging.getLogger(__name__)

Hook = Callable[[dict[str, float]], object]

_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_WORTH_SAVING = 2


class Run:
    """Building a run checks the config against the task, and writes nothing.

    Args:
        folder: of a run to go on with. By default ``train`` makes a new one.
        shelf: that of the run's population.
    """

    def __init__(self, config: Config, folder: RunFolder | None = None, shelf: Shelf | None = None) -> None:
        torch.set_num_threads(config.threads)
        _randomness.seed_globals(config.seed)
        device, self.folder, self.make_env = find_device("device", config.device), folder, env_factory(config)
        with ExitStack() as stack:
            env = stack.enter_context(closing(self.make_env()))
            task = describe_task(config, env)
            self.config = config = config.changed(task)
            config.refuse(config.given_in_vain())
            self.agent = build_agent(config, task, device)
            goes_on = folder and folder.checkpoint_file.exists()
            twins = self._choose_twins(env, folder if goes_on else None)
            # The agents of users may read a number from their options, and so compile it in.
            is_ours = not is_path(config.agent)
            shelf = (shelf or Shelf()).section(config.structure() if is_ours else repr(config.identity()))
            start = None if goes_on else load_start(self.agent, config)
            group = EnvGroup(task, config.num_envs)
            self.learner = Learner(self.agent, config, twins or group.timestep, start, shelf)
            self.envs: Any = InnerEnvs(self.learner) if twins else group
            truth = true_values(self.agent, env)
            evaluates = truth is None and config.evaluation.episodes > 0
            # Where one instance is enough, no other is ever made.
            self._only_env = env if config.num_envs == 1 and not evaluates and not twins else None
            if self._only_env:
                stack.pop_all()
        shares_a_process = config.num_envs > 1 and config.vectorization == "sync"
        advice = "use evaluation.episodes=0" + (" vectorization=async" if shares_a_process else "")
        is_independent = bool(twins) or (
            (evaluates or shares_a_process) and check_independence(self.make_env, task, advice)
        )
        self.scores_an_error = truth is not None
        self._judge = Judge(truth, side_by_side=is_independent, twins=twins, shelf=shelf)
        self.seconds = 0.0
        """Spent stepping and logging, without compiling, evaluating or saving."""
        self._is_under_way, self._owes_a_score = False, False

    def policy(self, *, borrows: bool = False) -> TrainedPolicy:
        """As it is now. It does not follow later learning."""
        state = self.learner.state
        model = Model(self.agent, state.agent.weights, state.moments, borrows=borrows)
        scale = state.reward_scale
        return TrainedPolicy(self.config, model, float(scale.unit) if scale else 1.0, self.make_env)

    def open_envs(self) -> None:
        if self.envs.is_open:
            return
        make_env = (lambda env=self._only_env: env) if self._only_env else self.make_env
        runner = partial(_runner, make_env, self.config.log_info, self.agent.episode_limit)
        self.envs.open(runner, asynchronous=self.config.vectorization == "async")

    def train(self, on_log: Hook = lambda row: None) -> dict[str, Any]:
        """Train to ``config.steps``, from the folder's checkpoint if it has one. Returns the summary."""
        with ExitStack() as stack:
            stack.callback(self._close_envs)
            folder = self.folder = self.folder or RunFolder.create(self.config)
            stack.enter_context(folder.locked())
            saved, finished = self._load(folder), folder.load_summary()
            if finished and saved and finished["steps"] >= max(self.config.steps, self.envs.steps):
                return finished
            with folder.recording_errors():
                self.open_envs()
                if saved:
                    self._go_on_from(saved)
                rewind(folder, saved["log_sizes"] if saved else {})
                if not finished:
                    folder.save_config(self.config)
                with closing(Logs(folder)) as logs:
                    score = self._loop(folder, logs, on_log)
                summary = self._summary(score)
                folder.finish(self.config, summary)
        return summary

    def advance(self, until: int, stop: Sequence[int] = ()) -> None:
        """Step to ``until``, or until something arrives in ``stop``."""
        learner, envs = self.learner, self.envs
        try:
            learner.machine.follow_changes()
            if isinstance(envs, InnerEnvs):
                envs.advance(until, stop)
            elif not self._is_under_way:
                envs.reset(self.config.seed)
                learner.step()
                self._is_under_way = True
            while envs.steps < until and not stop:
                envs.step(learner.actions)
                learner.step()
            self._check_inputs()
            if not learner.is_finite():
                raise FloatingPointError("the weights are no longer finite")
        except Exception as error:
            self._check_inputs()
            # A NaN can surface as some other error first, such as an action that makes no sense.
            if isinstance(error, FloatingPointError) or not learner.is_finite():
                lr = f" Most likely lr={self.config.lr:g} is too large." if hasattr(self.config, "lr") else ""
                raise DivergedError(f"learning had diverged by step {envs.steps:,}.{lr}") from error
            raise

    def _check_inputs(self) -> None:
        """A compiled step cannot raise, so it leaves flags."""
        if isinstance(self.envs, InnerEnvs):
            self.envs.check()
        self.learner.check_requirements()

    def _choose_twins(self, env: Env, saved_in: RunFolder | None) -> TensorGroup | None:
        """A run goes on in the kind of environment in which it began."""
        choose = partial(choose_twins, self.config, env, self.agent.task, self.agent.device)
        if saved_in is None:
            return choose(required=self.config.tensor_env is True)
        has_one = checkpoint.load(saved_in.latest())["learner"]["state"].get("envs") is not None
        if self.config.tensor_env == (not has_one):
            raise UsageError(f"tensor_env: the run was started with{'' if has_one else 'out'} one")
        return choose(required=True) if has_one else None

    def _score(self, signals: Sequence[int] = ()) -> Score | None:
        config, mode = self.config, self.learner.machine.backend.mode
        policy = self.policy(borrows=not is_path(config.agent) and config.net.target is None)
        return self._judge.score(policy, signals, mode, final=self.envs.steps >= config.steps)

    def _close_envs(self) -> None:
        if self._only_env and not self.envs.is_open:
            self._only_env.close()
        self.envs.close()

    def _loop(self, folder: RunFolder, logs: Logs, on_log: Hook) -> Score:
        config, envs, score, saved_at = self.config, self.envs, None, self.seconds
        self._last_logged = (envs.steps, self.seconds)
        periods = (config.log_every, -(-config.steps // config.evaluation.times), config.checkpoint_every)
        logs.hyperparameters(config.flat())
        bar = tqdm(
            total=config.steps, initial=envs.steps, unit="step", unit_scale=True, disable=None, leave=False
        )
        with bar, logging_redirect_tqdm(), HeldSignals() as held:
            while envs.steps < config.steps or self._owes_a_score:
                log_at, score_at, save_at = (min((envs.steps // p + 1) * p, config.steps) for p in periods)
                row: dict[str, float] = {}
                if not self._owes_a_score:
                    self._timed_advance(min(log_at, score_at, save_at), held.received, logs, bar)
                    self._owes_a_score = envs.steps >= score_at
                    row = self._metrics() if envs.steps >= log_at else {}
                is_worth_saving = self.seconds - saved_at > _SECONDS_WORTH_SAVING
                saves = envs.steps >= save_at or (self._owes_a_score and is_worth_saving)
                if self._owes_a_score and (score := self._score(held.received)):
                    row[score.tag], self._owes_a_score = score.value, False
                if row:
                    logs.scalars(envs.steps, row)
                    on_log({"step": envs.steps, **logs.episode_means(), **row})
                if saves or held.received:
                    held.acknowledge()
                    self._save(folder, logs)
                    saved_at = self.seconds
                    held.release(f"Stopped and saved at step {envs.steps:,}.")
        if unseen := set(config.log_info) - logs.info_keys:
            log.warning("log_info: no episode ended with %s in its info.", " or ".join(sorted(unseen)))
        score = score or self._score()
        assert score is not None
        return score

    def _timed_advance(self, until: int, signals: list[int], logs: Logs, bar: "tqdm[Any]") -> None:
        """Stops sooner if the progress bar is due."""
        backend, envs, recent = self.learner.machine.backend, self.envs, self._judge.recent_returns
        started, speed = time.perf_counter() - backend.seconds, envs.steps / (self.seconds or 1)
        self.advance(min(until, envs.steps + 1 + int(speed * _SECONDS_BETWEEN_REDRAWS)), signals)
        logs.episodes(envs.episodes)
        recent.extend(episode.total_reward for _, episode in envs.episodes)
        envs.episodes.clear()
        if recent:
            bar.set_postfix_str(f"return {fmean(recent):.4g}", refresh=False)
        bar.update(envs.steps - bar.n)
        self.seconds += time.perf_counter() - backend.seconds - started

    def _metrics(self) -> dict[str, float]:
        (steps, seconds), self._last_logged = self._last_logged, (self.envs.steps, self.seconds)
        return self.learner.metrics() | {"charts/SPS": (self.envs.steps - steps) / (self.seconds - seconds)}

    def _summary(self, score: Score) -> dict[str, Any]:
        backend = self.learner.machine.backend
        return {
            "steps": self.envs.steps,
            "steps_per_second": self.envs.steps / self.seconds,
            score.name: None if math.isnan(score.value) else score.value,
            "cut_episodes": score.cut_episodes,
            "compiled": backend.compiled and self.agent.is_compilable,
            "compile_seconds": backend.seconds,
        }

    def _save(self, folder: RunFolder, logs: Logs) -> None:
        state = {
            "config": self.config.plain(),
            "learner": self.learner.state_dict(),
            "generators": _randomness.global_state(),
            "log_sizes": logs.sizes(),
            "seconds": self.seconds,
            "recent": list(self._judge.recent_returns),
            "owes_a_score": self._owes_a_score,
        }
        checkpoint.save(folder.place_to_save(), state, self.envs.snapshot())

    def _load(self, folder: RunFolder) -> dict[str, Any] | None:
        """Takes up the learner's state, and changes no file."""
        if not folder.checkpoint_file.exists() and not folder.summary_file.exists():
            if folder.episodes_file.exists():
                log.info("%s stopped before its first checkpoint, so it starts again.", folder.path)
            return None
        saved = checkpoint.load(folder.latest())
        refuse_changes(parse(saved["config"], task=self.agent.task), self.config, extend=True)
        steps = int(saved["learner"]["state"]["steps"])
        if self.config.steps < min(steps, saved["config"]["steps"]):
            raise UsageError(f"steps: the run has already made {steps:,}")
        folder.episodes_at(saved["log_sizes"])
        saved["environment"] = checkpoint.load_environment(folder.latest(), saved)
        try:
            self.learner.load_state_dict(saved["learner"])
        except ValueError as error:
            raise UsageError(f"the checkpoint does not fit the agent as it is now: {error}") from error
        self.envs.steps, self.seconds, self._owes_a_score = steps, saved["seconds"], saved["owes_a_score"]
        self._judge.recent_returns.extend(saved["recent"])
        return saved

    def _go_on_from(self, saved: dict[str, Any]) -> None:
        log.info("Resuming at step %s of %s.", f"{self.envs.steps:,}", f"{self.config.steps:,}")
        self._is_under_way = saved["environment"] is not None or isinstance(self.envs, InnerEnvs)
        if saved["environment"] is not None:
            self.envs.restore(saved["environment"])
        elif not self._is_under_way:
            log.info("This environment cannot be saved, so its open episode ends here, as at a time limit.")
        _randomness.restore_globals(saved["generators"])
        self.learner.finish_updates(end_episodes=not self._is_under_way)


def _runner(make_env: Callable[[], Env], log_info: list[str], limit: int | None, intake: Intake) -> Runner:
    return Runner(make_env(), intake, log_info, limit)
