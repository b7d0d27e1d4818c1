"""Run folders written by releases. Never regenerate them: every later version must open them as they are."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import runs
from torchtrace.report.groups import collect
from torchtrace.training.loading import load_policy


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format*/*")), ids=lambda path: path.name
)
def test_a_stored_run_loads_reports_and_resumes(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "run")
    saved = torch.load(copy / "checkpoint.pt")["agent"]
    torch.testing.assert_close(load_policy(copy).model.state_dict(), saved["model"], rtol=0, atol=0)
    (group,), problems = collect(copy)
    assert (group.scores, problems) == ([6], [])
    assert runs.resume(copy, steps=32)[1]["steps"] == 32
    assert (copy / "episodes.csv").read_text().split()[1:] == [
        f"{step},6.0,6" for step in (6, 12, 18, 26, 32)
    ]
