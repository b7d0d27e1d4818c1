import sys

import pytest

from torchtrace.cli import ladders


def climb(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torchtrace-ladders", *map(str, arguments)])
    ladders.main()


def test_a_ladder_is_scored_by_its_rungs_and_goes_on_from_its_folder(tmp_path, monkeypatch, capsys):
    rungs = {n: ({"length": n}, 1200) for n in (1, 2)}
    monkeypatch.setitem(
        ladders.LADDERS, "memory_length", ladders.LADDERS["memory_length"]._replace(rungs=rungs)
    )
    for folder, options, score in (
        ("a", "net=rtu", "1.00"),
        ("b", "net=mlp", "0.00"),
        ("a", "net=rtu", "1.00"),
    ):
        climb(
            monkeypatch,
            tmp_path / folder,
            "algo=q_lambda",
            options,
            "compile=false",
            "--only",
            "memory_length",
        )
        assert capsys.readouterr().out.startswith(f"memory_length {score}")
    with pytest.raises(SystemExit, match="was started with"):
        climb(monkeypatch, tmp_path / "a", "algo=q_lambda", "--only", "memory_length")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo=q_lambda", "folder"),
        ("a memory_length", "--only"),
        ("a seed=0,1", "one number"),
        ("a steps=9", "set by"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        climb(monkeypatch, *arguments.split())
    assert not any(tmp_path.iterdir())
