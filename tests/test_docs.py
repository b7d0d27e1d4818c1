"""Runs the Python in the README and the docs. The blocks of a page share their variables."""

import difflib
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from tests import runs
from torchtrace.cli.reading import load_config
from torchtrace.training.config import known_keys

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"


def run_page(page):
    sys.modules["page"] = ModuleType("page")  # as a script is, so that its classes can be found by name
    scope = vars(sys.modules["page"])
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


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", sorted(page.name for page in (ROOT / "docs").glob("*.md")))
def test_the_pages_python_runs_and_its_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.train("steps=9 evaluation.episodes=1", "runs/my-run")
    run_page(ROOT / "docs" / page)
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    assert [link for link in links if "://" not in link and not (ROOT / "docs" / link).exists()] == []


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", sorted(page.name for page in RELEASED.glob("*.md")))
def test_the_python_of_the_released_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.train("steps=9 evaluation.episodes=1", "runs/my-run")
    assert len(run_page(RELEASED / page)) > 2


def test_the_released_commands_are_accepted():
    for options in (RELEASED / "commands.txt").read_text().splitlines():
        assert load_config(*options.split()).steps


def test_the_page_on_extending_shows_the_example_as_it_is():
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for name in ("target", "rule", "agent"):
        assert (ROOT / f"examples/gated/{name}.py").read_text(encoding="utf-8").split("\n\n\n", 1)[1] in page


def test_the_released_recipes_work():
    scope, weights = run_page(RELEASED / "contributing.md"), torch.zeros(2, requires_grad=True)
    optimizer = scope["ClippedTD"]([weights], lr=0.5)
    optimizer.td_loss(3 * weights[0], -7.0).backward()
    optimizer.step()
    assert weights.tolist() == [-0.5, 0]
    assert scope["q_pi"](run_page(ROOT / "docs/replay.md")["path"], gamma=0.5)[0] == 7


def test_the_diff_is_the_one_between_the_examples():
    old, new = (
        (ROOT / f"examples/{name}.py").read_text().splitlines()
        for name in ("q_learning_adam", "sarsa_lambda")
    )
    changed = [line[0] + line[2:] for line in difflib.ndiff(old, new) if line.startswith(("-  ", "+  "))]
    shown = re.search(r"```diff\n(.*?)```", (ROOT / "docs/optimizers.md").read_text(encoding="utf-8"), re.S)[
        1
    ]
    assert sorted(shown.splitlines()) == sorted(changed)


def test_every_command_in_the_results_composes():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    commands = re.findall(r"`((?:algo|env|preset)=[^`,]+)`", page)
    assert len(commands) > 15
    for options in commands:
        assert load_config(*options.split()).steps


def test_every_option_is_documented_and_every_listed_command_builds():
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"`\+?([\w.]+)", page.replace(".KEY", "")))
    assert known_keys() - documented - {"net.kind", "epsilon", "normalize", "evaluation"} == set()
    for options in re.findall(r"`(algo=[^`]+)`", (ROOT / "docs/methods.md").read_text(encoding="utf-8")):
        assert runs.advance(runs.build(f"{options} compile=false"), 3)
