import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchtrace.cli.reading import load_config

ROOT = Path(__file__).parents[2]
SHARED_TAGS = {
    *("charts/episodic_return", "charts/episodic_length", "charts/epsilon", "charts/SPS", "eval/return"),
    *("losses/td_loss", "losses/td_error", "losses/q_values"),
    *("traces/backup_length", "traces/cut_share", "traces/importance_ratio"),
}


def test_the_script_is_quiet_off_a_terminal_and_says_where_the_results_are(tmp_path):
    command = [sys.executable, ROOT / "train.py", "algo=qsigma", "n=4", "steps=2e2", "learning_starts=150"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (folder,) = tmp_path.glob("*/*")
    assert result.stderr == ""
    assert f"tensorboard --logdir runs/{folder.name}" in result.stdout


@pytest.mark.parametrize(
    ("options", "own_tags"),
    [("algo=qsigma learning_starts=200", set()), ("algo=sarsa_lambda", {"traces/trace_norm"})],
)
def test_the_run_folder(cli, options, own_tags):
    cli(f"{options} steps=300 lam=0.7 out=run")
    folder = Path("run")
    assert yaml.safe_load((folder / "config.yaml").read_text())["lam"] == 0.7
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["steps"] == 300
    assert summary["steps_per_second"] > 0
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format"] == 2

    rows = list(csv.DictReader((folder / "episodes.csv").read_text().splitlines()))
    assert all(float(row["return"]) == int(row["length"]) for row in rows)
    assert sum(int(row["length"]) for row in rows) == int(rows[-1]["step"])
    events = EventAccumulator(str(folder)).Reload()
    assert set(events.Tags()["scalars"]) >= SHARED_TAGS | own_tags
    assert [event.step for event in events.Scalars("charts/episodic_return")] == [
        int(r["step"]) for r in rows
    ]
    assert events.Scalars("eval/return")[-1].value == pytest.approx(summary["eval_return"])
    assert events.PluginTagToContent("hparams")


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("n=0", "n:"),
        ("n=2.5", "n:"),
        ("n=true", "n:"),
        ("sigma=2", "sigma:"),
        ("lr=nan", "lr:"),
        ("+sgima=0", "sgima: there is no such option; did you mean sigma?"),
        ("sgima=0", "sgima: there is no such option; did you mean sigma?"),
        ("+net.hiden=[3]", "net.hiden:"),
        ("algo=qsigma trace=dutch", "trace: has no effect with algo=qsigma"),
        ("algo=sarsa_lambda n=4", "n:"),
        ("algo=sarsa sigma=0.5", "sigma:"),
        ("algo=sarsa_lambda optimizer=adam", "optimizer:"),
        ("algo=qsigma optimizer=normalized", "optimizer:"),
        ("+optimizer.typo=1", "optimizer.typo: has no effect with optimizer=adam"),
        ("algo=qsimga", "algo: there is no 'qsimga'; choose from actor_critic, "),
        ("algo=sarsa_lambda trace=replacing", "trace: optimizer=normalized takes"),
        ("algo=qsigma form=online", "form:"),
        ("online=true batch_size=8", "batch_size: has no effect with online=true"),
        ("algo=lambda_return n=4", "n: has no effect with form=offline"),
        ("algo=retrace epsilon.end=0", "epsilon: the behaviour policy must cover"),
        ("algo=sarsa_lambda target_policy=softmax epsilon.end=0", "epsilon: the behaviour policy must cover"),
        ("algo=td_lambda behaviour_probs=[0,1] target_probs=[0.5,0.5]", "behaviour_probs: must cover"),
        ("net=tiles", "net: tile coding needs a finite range"),
        ("wrappers=[gymnasium.wrappers.NormalizeObservation]", "wrappers: NormalizeObservation"),
        ("algo=q_lambda +optimizer.lam=0.1", "optimizer.lam: set lam="),
        ("algo=actor_critic epsilon={end:0.5}", "epsilon.end: has no effect"),
        ("optimizer.name=lbfgs", "optimizer:"),
        ("env=FrozenLake-v1 +env_kwargs.map_name=5x5", "env_kwargs:"),
        ("net._target_=torch.nn.LazyLinear +net.out_features=5", "net._target_: for a batch of 2"),
        ("net._target_=os.system", "net._target_: 'os.system' is not a subclass"),
        ("env=Taxi-v4 algo=td_lambda behaviour_probs=[0,0,0,0,0.5,0.5]", "behaviour_probs:"),
        ("epsilon=0.1", "epsilon: set its parts"),
        ("env=CartPole-v9", "env:"),
        ("env=nowhere:Thing-v0", "env:"),
        ("env=Pendulum-v1", "algo: qsigma needs Discrete actions"),
        ("+env_kwargs.typo=1", "env_kwargs:"),
        ("device=cuda:99", "device:"),
    ],
)
def test_a_bad_option_gets_one_line_that_names_it_and_leaves_nothing_behind(cli, options, start, capsys):
    with pytest.raises(SystemExit) as stop:
        cli(options)
    assert stop.value.code.startswith(f"error: {start}")
    assert "\n" not in stop.value.code
    assert capsys.readouterr().err == ""
    assert not list(Path().iterdir())


def test_a_folder_with_a_run_is_not_overwritten(cli):
    cli("steps=50 out=run")
    before = Path("run/summary.json").read_text()
    with pytest.raises(SystemExit, match="holds another run"):
        cli("steps=60 seed=1 out=run")
    assert Path("run/summary.json").read_text() == before


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ("steps=999", False),
        ("steps=1e3", "tape"),
        ("steps=100_000", "auto"),
        ("steps=10 compile=true", True),
        ("compile=false", "tape"),
        ("compile=eager", False),
    ],
)
def test_the_config_alone_decides_whether_to_compile(options, mode):
    assert load_config(*options.split()).mode == mode
