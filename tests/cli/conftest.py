import shlex
import sys

import pytest

from torchtrace.cli import train


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, command=train):
        monkeypatch.setattr(sys, "argv", ["command", *shlex.split(arguments)])
        command.main()

    return run
