"""``torchtrace-evaluate``."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from torchtrace.cli.console import plain_errors, prepare
from torchtrace.envs.independence import check_independence
from torchtrace.errors import UsageError
from torchtrace.training.config import Evaluation
from torchtrace.training.evaluation import Judge, record_episode, true_values
from torchtrace.training.loading import load_policy
from torchtrace.training.policy import TrainedPolicy


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the policy in a run's checkpoint.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--episodes", help="how many episodes (default: as in the run)")
    parser.add_argument("--seed", help="for the environments (default: the run's)")
    parser.add_argument("--video", action="store_true", help="also record an episode, as RUN/episode.mp4")
    arguments = parser.parse_args()
    prepare()
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # recording needs no screen
    with plain_errors():
        policy = load_policy(arguments.run)
        episodes = arguments.episodes or policy.config.evaluation.episodes or Evaluation().episodes
        changes = {"evaluation.episodes": episodes, "seed": arguments.seed}
        policy.config = policy.config.changed(**{key: value for key, value in changes.items() if value})
        score = _judge(policy).score(policy)
        assert score is not None
        print(f"{score.name} {score.value:.6g}{score.caveat}")
        if arguments.video:
            record_episode(policy, arguments.run / "episode.mp4")
            print(f"Video: {arguments.run / 'episode.mp4'}")


def _judge(policy: TrainedPolicy) -> Judge:
    if not policy.config.evaluation.episodes:
        raise UsageError("--episodes: must be at least 1")
    with closing(policy.make_env()) as env:
        if truth := true_values(policy.model.agent, env):
            return Judge(truth, side_by_side=False)
    try:
        side_by_side = check_independence(policy.make_env, policy.task, "")
    except UsageError:  # with no training beside them, one instance at a time is right
        side_by_side = False
    return Judge(None, side_by_side=side_by_side)
