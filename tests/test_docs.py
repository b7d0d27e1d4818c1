"""Runs the Python in the README and the docs. The blocks of a page share their variables."""

import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def run_page(page):
    scope = {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        exec(compile(block, str(page), "exec"), scope)
    return scope


def test_the_readme_example_learns():
    scope = run_page(ROOT / "README.md")
    env, net, steps = scope["env"], scope["net"], 0
    for seed in range(5):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(int(net(torch.tensor(obs)).argmax()))
            steps, ended = steps + 1, terminated or truncated
    assert steps / 5 > 75  # a random policy lasts about 22 steps
