"""Scores a policy without touching the training run."""

import importlib.util
import math
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tqdm import tqdm

from torchtrace import _randomness
from torchtrace.agents import Agent
from torchtrace.agents.prediction import Prediction
from torchtrace.envs.intake import Intake, blank_timestep
from torchtrace.envs.make import Env
from torchtrace.envs.runner import Runner
from torchtrace.envs.tensor_group import TensorGroup
from torchtrace.errors import UsageError
from torchtrace.runtime import Mode, Shelf
from torchtrace.training.acting import WIDTH, Actor
from torchtrace.training.policy import TrainedPolicy

# A program also computes the rows whose episodes have ended.
_MOST_WEIGHTS_FOR_IDLE_ROWS = 1 << 16
# With no known limit, episodes are cut at the first, unless one of them ends by itself before the second.
_USUAL_CUT, _LATEST_CUT = 10_000, 50_000
_RECENT_EPISODES = 20

TrueValues = tuple[Any, Any]


class Score(NamedTuple):
    """The one number by which a run is judged."""

    name: str
    """Its key in ``summary.json``."""
    value: float
    cut_episodes: int = 0

    @property
    def tag(self) -> str:
        return f"eval/{self.name.removeprefix('eval_')}"

    @property
    def caveat(self) -> str:
        cut = f"; {self.cut_episodes} of the episodes were cut short (see evaluation.max_steps)"
        return cut if self.cut_episodes else ""

    @classmethod
    def in_summary(cls, summary: dict[str, Any]) -> "Score":
        name = next(
            (key for key in ("rms_error", "training_return", "reward_rate") if key in summary), "eval_return"
        )
        return cls(
            name, math.nan if summary[name] is None else float(summary[name]), summary.get("cut_episodes", 0)
        )


def true_values(agent: Agent, env: Env) -> TrueValues | None:
    """Observations and their values, for prediction in an environment that knows them."""
    options, solve = agent.options, getattr(env.unwrapped, "true_values", None)
    if solve is None or not isinstance(agent, Prediction):
        return None
    # Centred values differ from the true ones by a constant.
    if options.wrappers or options.feedback or options.centering:
        return None
    policy = agent.target_policy.double().numpy()
    if agent.followed:
        obs = torch.as_tensor(solve(policy / policy.sum(), options.gamma)[0], device=agent.device)
        policy = agent.policies(options, obs, None)[1].double().numpy(force=True)
    return solve(policy / policy.sum(-1, keepdims=True), options.gamma)


class Judge:
    """Scores by the error if the truth is known, else by evaluation episodes, else by training's.

    Args:
        side_by_side: whether several instances of the environment may be open at once.
    """

    def __init__(
        self,
        truth: TrueValues | None,
        *,
        side_by_side: bool,
        twins: TensorGroup | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        self._truth, self._width = truth, WIDTH if side_by_side else 1
        self._twins, self._shelf = twins, shelf or Shelf()
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)

    def score(
        self, policy: TrainedPolicy, signals: Sequence[int] = (), mode: Mode = False, *, final: bool = True
    ) -> Score | None:
        """None if something arrives in ``signals`` before the episodes are over.

        Args:
            mode: that of the training step.
            final: whether Gymnasium's own environment must be used, and not its twin.
        """
        if self._truth:
            errors = policy.values(self._truth[0])[:, 0] - self._truth[1]
            return Score("rms_error", float(np.sqrt(np.mean(errors**2))))
        config = policy.config
        if not config.evaluation.episodes:
            return Score("training_return", fmean(self.recent_returns or [math.nan]))
        seeds = np.random.SeedSequence([config.seed, 1]).generate_state(config.evaluation.episodes).tolist()
        episodes: list[tuple[float, bool]] = []
        bar = tqdm(desc="Evaluating", unit="step", unit_scale=True, delay=2, disable=None, leave=False)
        with _randomness.borrowed_globals(config.seed), bar:
            actor = self._actor(policy, mode)
            for start in range(0, len(seeds), self._width):
                some = seeds[start : start + self._width]
                if actor and self._twins and (self._twins.is_original or not final):
                    actor.begin(_randomness.seeds(config.seed, 4 + start, len(some)))
                    episodes += _play(actor, len(some), _known_limit(policy), signals)
                else:
                    with closing(_Episodes(policy, actor or policy, bar)) as played:
                        played.begin(some)
                        episodes += _play(played, len(some), _known_limit(policy), signals)
                if signals:
                    return None
        totals, cuts = zip(*episodes, strict=True)
        if _is_continuing(policy):
            return Score("reward_rate", fmean(totals) / (_known_limit(policy) or 1))
        return Score("eval_return", fmean(totals), sum(cuts))

    def _actor(self, policy: TrainedPolicy, mode: Mode) -> Actor | None:
        """Beside Gymnasium's steps, machine code would not win back the time that it takes to build."""
        if self._twins and mode in (True, "auto"):
            return Actor(policy, self._twins, "auto", self._shelf)
        is_small = sum(map(torch.numel, policy.model.weights.values())) <= _MOST_WEIGHTS_FOR_IDLE_ROWS
        if mode is False or not is_small or self._width == 1 or policy.model.agent.device.type != "cpu":
            return None
        return Actor(policy, self._twins, "tape", self._shelf)


class _Episodes:
    """Evaluation episodes in Gymnasium's environments, with the methods that ``Actor`` has for twins."""

    def __init__(self, policy: TrainedPolicy, decider: Actor | TrainedPolicy, bar: "tqdm[Any]") -> None:
        self._policy, self._decide, self._bar = policy, decider.decide, bar
        self._runners: list[Runner] = []
        self._exits = ExitStack()

    def begin(self, seeds: list[int]) -> None:
        task = self._policy.task
        self._now = blank_timestep(task, len(seeds))
        self._memory = self._policy.model.agent.blank_memory(len(seeds))
        for row, seed in enumerate(seeds):
            runner = Runner(self._policy.make_env(), Intake(task, self._now, row))
            self._runners.append(self._exits.enter_context(closing(runner)))
            runner.reset(seed)

    def play_on(self, rows: Sequence[int], until: int, signals: Sequence[int]) -> list[int]:
        runners = self._runners
        while not signals and (
            rows := [r for r in rows if not runners[r].ended and runners[r].length < until]
        ):
            actions, self._memory = self._decide(self._now, rows, self._memory)
            for row, action in zip(rows, actions, strict=True):
                runners[row].step(action)
            self._bar.update(len(rows))
        return [row for row, runner in enumerate(runners) if not runner.ended]

    def results(self) -> list[tuple[float, bool]]:
        return [(runner.total_reward, not runner.ended) for runner in self._runners]

    def close(self) -> None:
        self._exits.close()


def _play(
    episodes: Actor | _Episodes, count: int, limit: int | None, signals: Sequence[int]
) -> list[tuple[float, bool]]:
    """Each episode's return, and whether it was cut."""
    going, at_the_cut = episodes.play_on(range(count), limit or _USUAL_CUT, signals), episodes.results()
    if limit or not going or going[0] in episodes.play_on(going[:1], _LATEST_CUT, signals):
        return at_the_cut
    episodes.play_on(going, _LATEST_CUT, signals)
    return episodes.results()


def _known_limit(policy: TrainedPolicy) -> int | None:
    usual = _USUAL_CUT if _is_continuing(policy) else None
    return policy.config.evaluation.max_steps or policy.task.time_limit or usual


def _is_continuing(policy: TrainedPolicy) -> bool:
    return policy.task.is_continuing or policy.config.centers


def record_episode(policy: TrainedPolicy, path: Path) -> None:
    """Write a video of one episode, a frame at a time."""
    if not importlib.util.find_spec("imageio_ffmpeg"):
        raise UsageError("--video needs the package imageio-ffmpeg: pip install imageio-ffmpeg")
    import imageio_ffmpeg

    with closing(policy.make_env(render_mode="rgb_array")) as env:
        obs, info = env.reset(seed=policy.config.seed)
        policy.reset()
        try:
            frame: Any = env.render()
        except (gym.error.Error, NotImplementedError) as error:
            raise UsageError(f"--video: {policy.config.env} cannot draw itself: {error}") from error
        size, rate = frame.shape[1::-1], env.metadata.get("render_fps", 30)
        with closing(
            imageio_ffmpeg.write_frames(path, size, fps=rate, macro_block_size=2, ffmpeg_log_level="error")
        ) as video:
            video.send(None)
            for _ in range(_known_limit(policy) or _USUAL_CUT):
                video.send(np.ascontiguousarray(frame if frame.dtype == np.uint8 else 255 * frame, np.uint8))
                obs, _, terminated, truncated, info = env.step(policy(obs, info))
                frame = env.render()
                if terminated or truncated:
                    break
