"""``torchtrace-evaluate``."""

import argparse
import os
from pathlib import Path

from torchtrace.cli.console import plain_errors, prepare
from torchtrace.training.evaluation import record_episode
from torchtrace.training.loading import load_policy
from torchtrace.training.scores import build_score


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
        changes = {"evaluation.episodes": arguments.episodes, "seed": arguments.seed}
        policy.config = policy.config.changed(**{key: value for key, value in changes.items() if value})
        score = build_score(policy)
        print(f"{score.name} {score.measure():.6g}")
        if arguments.video:
            record_episode(policy, arguments.run / "episode.mp4")
            print(f"Video: {arguments.run / 'episode.mp4'}")
