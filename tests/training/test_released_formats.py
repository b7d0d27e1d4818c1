"""What releases stored. Never regenerate these files: every later version must open them as they are.

The ``.pt`` files beside the folders hold what that release went on to compute from the same state.
"""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests import runs
from tests.optim.helpers import BUILDERS, network, through_disk, train
from torchtrace import NStepReplayBuffer
from torchtrace.cli.reading import load_config
from torchtrace.replay import Batch
from torchtrace.report.groups import collect
from torchtrace.training import checkpoint
from torchtrace.training.folder import RunFolder
from torchtrace.training.loading import load_policy

FORMAT_1 = Path(__file__).parent / "format1"
STOPPED, OPTIMIZERS, BUFFERS = (
    torch.load(FORMAT_1 / f"{name}.pt") for name in ("stopped", "optimizers", "buffers")
)


@pytest.mark.parametrize("name", ["replay", "streaming"])
def test_a_finished_run_reports_and_can_be_extended(name, tmp_path):
    copy = shutil.copytree(FORMAT_1 / name, tmp_path / "run")
    (group,), problems = collect(copy)
    assert (group.scores, problems) == ([6], [])
    assert runs.resume(copy, steps=32)[1]["steps"] == 32
    assert (copy / "episodes.csv").read_text().split()[1:] == [
        f"{step},6.0,6" for step in (6, 12, 18, 26, 32)
    ]


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_keeps_its_policy_and_resumes(name, tmp_path):
    copy, expected = shutil.copytree(FORMAT_1 / "stopped" / name, tmp_path / "run"), STOPPED[name]
    assert RunFolder(copy).load_config().identity() == load_config(*expected["options"].split()).identity()
    policy = load_policy(copy)
    obs = torch.stack([torch.as_tensor(policy.make_env().reset(seed=seed)[0]) for seed in range(2)])
    assert_close(policy.model(obs), expected["outputs"])
    episodes = (copy / "episodes.csv").read_text()
    run, summary = runs.resume(copy)
    assert summary["steps"] >= 40
    # With one action and no replay nothing is random, so the rest of the run is the release's too.
    if "actions=1" in expected["options"] and "learning_starts" not in expected["options"]:
        assert (copy / "episodes.csv").read_text().startswith(episodes)
        is_late = name == "online_control"  # the release made each update a step later
        assert_close(runs.values(run, obs), expected["final_outputs"], rtol=0, atol=0.02 if is_late else 1e-4)


@pytest.mark.parametrize("name", [name for name in STOPPED if "windows" in STOPPED[name]])
def test_a_stopped_run_keeps_every_window_and_priority(name):
    run, expected = runs.build(STOPPED[name]["options"]), STOPPED[name]["windows"]
    saved = checkpoint.load(FORMAT_1 / "stopped" / name)
    run.learner.load_state_dict(saved["learner"])
    windows = run.agent.storage.windows(runs.state(run).ring, expected["indices"], run.config.n)
    assert_close(windows, {key: expected.get(key) for key in windows}, check_dtype=False)
    if priorities := saved["agent"]["buffer"]["priorities"]:
        known = expected["indices"][expected["indices"] < priorities["known"]] % 16
        assert_close(runs.state(run).priorities.sums[0][known], priorities["masses"][known].float())


@pytest.mark.parametrize("name", BUILDERS)
def test_optimizer_state_continues(name):
    model, saved = network(), OPTIMIZERS[name]
    optimizer = BUILDERS[name](model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(train(model, optimizer, range(4, 8)), saved["later_weights"])


def test_a_pickled_optimizer_continues():
    model, optimizer = pickle.loads((FORMAT_1 / "optimizer.pkl").read_bytes())
    assert_close(train(model, optimizer, range(4, 8)), OPTIMIZERS["Normalized-dutch"]["later_weights"])


@pytest.mark.parametrize("name", BUFFERS)
def test_buffer_state_continues(name):
    saved = BUFFERS[name]
    opened, buffer = (NStepReplayBuffer(**saved["settings"]) for _ in range(2))
    opened.load_state_dict(saved["state"])
    buffer.load_state_dict(through_disk(opened.state_dict()))
    for step in saved["later_steps"]:
        buffer.add(*step)
    assert_close(buffer.windows(saved["later_windows"]["indices"]), Batch(**saved["later_windows"]))
    assert_close(buffer.sample(16), Batch(**saved["later_sample"]))
