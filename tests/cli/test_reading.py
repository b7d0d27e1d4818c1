"""A run is the run that was asked for, however it was asked."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests import runs
from torchtrace.cli.layers import CONF
from torchtrace.cli.reading import load_config
from torchtrace.errors import UsageError
from torchtrace.training.folder import RunFolder

TINY = "steps=20 evaluation.times=1 evaluation.episodes=1"


def identity(folder):
    return RunFolder(folder).load_config().identity()


def folders(root):
    return sorted(file.parent.name for file in Path(root).rglob("summary.json"))


@pytest.mark.parametrize("name", ["mine", "config"])
@pytest.mark.parametrize("head", ["", "defaults: [config, _self_]\n", "defaults: [_self_, config]\n"])
def test_a_files_keys_mean_what_they_mean_on_the_command_line(cli, head, name):
    keys = {
        "algo": "q_lambda",
        "optimizer": "td_lambda",
        "net": "tiles",
        "preset": "mountaincar",
        "epsilon.end": 0.3,
    }
    Path("own").mkdir()
    Path(f"own/{name}.yaml").write_text(head + yaml.safe_dump(keys) + "out: 2024_01_02\n")
    cli(f"--config-dir own --config-name {name} {TINY}")
    cli(f"-m --config-dir own --config-name {name} {TINY} seed=0,1 out=sweep")
    expected = load_config(*(f"{key}={value}" for key, value in keys.items()), *TINY.split()).identity()
    assert identity("2024_01_02") == identity("sweep/seed=1") == expected
    assert (expected["agent"], expected["lr"]) == ("streaming", 0.04)


def test_the_released_way_to_write_a_file_and_an_algorithm(cli):
    Path("algo").mkdir()
    head = "# @package _global_\ndefaults: [override /agent: streaming, override /optimizer: normalized]\n"
    Path("algo/retrace_lambda.yaml").write_text(f"{head}algo: retrace_lambda\nmethod: retrace\nlam: 0.9\n")
    Path("mine.yaml").write_text(
        "defaults:\n  - config\n  - override algo: retrace_lambda\n  - _self_\nlr: ${lam}\n"
    )
    cli(f"--config-dir . --config-name mine {TINY} 'out=runs/${{algo}}-${{seed}}'")
    assert (
        identity("runs/retrace_lambda-0").items()
        >= {"agent": "streaming", "method": "retrace", "lr": 0.9}.items()
    )
    Path("algo/retrace_lambda.yaml").write_text(f"{head}algo: retrace_lambda\nmethod: retrace\nlamda: 0.9\n")
    with pytest.raises(SystemExit, match=r"lamda: there is no such option.*in algo/retrace_lambda"):
        cli("--config-dir . algo=retrace_lambda")


def test_a_runs_saved_config_runs_it_again(cli):
    cli(f"algo=retrace n=2 preset=acrobot optimizer=sgd {TINY} out=first")
    cli("--config-dir first --config-name config out=second")
    runs.assert_same_run(Path("first"), Path("second"))
    cli("--config-dir first --config-name config algo=tree_backup out=third")
    assert identity("third") == identity("first") | {"algo": "tree_backup", "method": "tree_backup"}
    old = shutil.copytree(Path(__file__).parents[1] / "training/format1/stopped/nstep_td", "old")
    cli("--config-dir old --config-name config")
    assert identity(next(Path("runs").iterdir())) == identity(old)


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("algo=td_lambda method=tdlambda", "method: prediction takes"),
        ("algo=actor_critic method=sarsa", "method: should be 'actor_critic'"),
        ("algo=qsigma agent=streaming", "agent: algo=qsigma has the agent replay"),
        ("agent=streaming", "agent: is set by algo="),
        ("algo=dqn lam=0.3", "lam: has no effect with n=1"),
        ("n=1 sigma=0", "sigma: has no effect with n=1"),
        ("n=1 form=sampled rho_max=3", "rho_max: has no effect with n=1"),
        ("algo=lambda_return form=truncated n=1 lam=0.5", "lam: has no effect with n=1"),
        ("algo=q_lambda target_policy=greedy", "target_policy: has no effect with method=watkins"),
        ("env=Taxi-v4 net.sparsity=0.5", "net.sparsity: has no effect with a table"),
        ("env=Taxi-v4 normalize.observations=false", "normalize.observations: has no effect with discrete"),
        ("net._target_=tests.parts.Plain net.hidden=[9]", "net.hidden: has no effect"),
        ("n=1e6", "n: should be less than or equal to 10000"),
        ("n=1e4 batch_size=1e4", "batch_size: batch_size × n may be at most"),
        ("num_envs=1e6", "num_envs: should be less than or equal to 4096"),
        ("num_envs=1e3 vectorization=async", "num_envs: with vectorization=async it may be at most 256"),
        ("net.hidden=[1e6,1e6]", "net: it would have 1e+12 weights"),
        ("net.hidden=[9e8]", "net: it would have"),
        ("n=1,4", "n: several values make a sweep"),
    ],
)
def test_what_would_not_be_the_run_asked_for_is_refused(options, start):
    with pytest.raises(UsageError) as refusal:
        runs.build(options)
    assert str(refusal.value).startswith(start)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("algo=dqn n=1,2 lam=0.3,1", ["n=1", "n=2,lam=0.3", "n=2,lam=1"]),
        ("n=1,2 sigma=0,1", ["n=1", "n=2,sigma=0", "n=2,sigma=1"]),
        (
            "env=Taxi-v4,Acrobot-v1 net.sparsity=0,0.5",
            ["env=Acrobot-v1,net.sparsity=0", "env=Acrobot-v1,net.sparsity=0.5", "env=Taxi-v4"],
        ),
        (
            "algo=q_lambda optimizer=obgd,streamx optimizer.kappa=1,3",
            ["optimizer=obgd,optimizer.kappa=1", "optimizer=obgd,optimizer.kappa=3", "optimizer=streamx"],
        ),
        (
            "algo=q_lambda,examples.gated.AdvantageLearning +alpha=0.1",
            ["algo=examples.gated.AdvantageLearning", "algo=q_lambda"],
        ),
    ],
)
def test_in_a_sweep_the_jobs_merge(cli, options, names):
    cli(f"-m {options} {TINY} out=sweep")
    assert folders("sweep") == sorted(f"{name},seed=0" for name in names)


def test_the_actors_options_and_the_critics_can_each_be_set():
    base = "algo=actor_critic optimizer=obgd net=mlp"
    done = [
        runs.build(f"{base} {options}")
        for options in ("", "optimizer.kappa=0.5", "actor_optimizer.kappa=0.5")
    ]
    for run in done:
        runs.advance(run, 1)
    actors, critics = (
        [runs.state(run).weights[f"{name}.7.bias"].tolist() for run in done] for name in ("network", "critic")
    )
    assert actors[0] == actors[1] != actors[2]
    assert critics[0] == critics[2] != critics[1]


@pytest.mark.parametrize(
    "path", ["runs/study/n=1,seed=1", "é漢", "2024_01_02", "1e3", "a b/it's (new)", "true"]
)
def test_a_path_is_taken_as_typed(cli, path):
    cli(f'"out={path}" {TINY}')
    cli(f'"resume={path}" steps=30')
    cli(f'-m "init={path}" "out={path}/next" seed=0,1 {TINY}')
    assert RunFolder(path).load_summary()["steps"] == 30
    assert folders(f"{path}/next") == ["seed=0", "seed=1"]


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        ("-m hydra.job.chdir=true out=X", "X/seed=0"),
        ("hydra.job.chdir=true out=X", "X"),
        ("hydra.run.dir=X", "X"),
        ("-m hydra.sweep.dir=X", "X/seed=0"),
    ],
)
def test_results_go_where_they_are_sent(cli, options, folder):
    cli(f"{options} {TINY}")
    assert list(Path().rglob("summary.json")) == [Path(folder, "summary.json")]


def test_help_shows_where_each_value_came_from(cli, capsys):
    cli("--cfg job preset=acrobot gamma=0.5")
    printed = capsys.readouterr().out
    sources = {line.split(":")[0].strip(): line.rpartition("# ")[2] for line in printed.splitlines()}
    assert (
        sources.items() >= {"gamma": "command line", "n": "tuned/acrobot/replay", "sigma": "default"}.items()
    )
    assert yaml.safe_load(printed) == load_config("preset=acrobot", "gamma=0.5").plain() | {"out": None}


def test_a_step_size_goes_only_with_the_rule_and_the_model_that_it_was_tuned_for():
    assert load_config("algo=q_lambda", "preset=minatar", "optimizer=streamx").lr == 5e-3
    assert load_config("algo=q_lambda", "preset=minatar").lr == load_config("algo=q_lambda").lr
    assert load_config("algo=qrc_lambda", "net=tiles").lr == load_config("algo=qsigma", "net=tiles").lr


def test_a_stored_config_takes_the_default_of_an_option_that_it_lacks(tmp_path):
    runs.train(TINY, tmp_path)
    before, values = identity(tmp_path), yaml.safe_load((tmp_path / "config.yaml").read_text())
    del values["double_q"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    assert identity(tmp_path) == before


@pytest.mark.parametrize(
    "preset", sorted(file.stem for file in CONF.glob("preset/*.yaml") if file.stem != "mujoco")
)
def test_every_algo_takes_every_preset_with_discrete_actions(preset):
    for algo in {file.stem for file in CONF.glob("algo/*.yaml")} - {"own"}:
        assert load_config(f"algo={algo}", f"preset={preset}").algo == algo


@pytest.mark.parametrize("entry", ["base", "/config", "config.yaml"])
def test_a_file_may_reach_our_config_by_any_way(cli, entry):
    Path("base.yaml").write_text("defaults: [config, _self_]\n")
    Path("mine.yaml").write_text(f"defaults: [{entry}, _self_]\nn: 2\n")
    cli(f"--config-dir . --config-name mine {TINY} ++hydra.run.dir=run")
    assert identity("run")["n"] == 2


def test_a_name_given_beside_its_group_wins():
    assert load_config("optimizer=adamw", "optimizer.name=NAdam").flat()["optimizer.name"] == "NAdam"


def test_a_sweep_takes_globs_and_passes_no_other_run_off_as_its_own(cli):
    cli(f"-m algo=glob(sarsa*) {TINY} out=sweep")
    assert folders("sweep") == ["algo=sarsa,seed=0", "algo=sarsa_lambda,seed=0"]
    for options, cause in [
        ("algo=glob(sarsa*) steps=10 out=sweep", "was started with 20"),
        ("seed=range(0)", "no jobs"),
        ("n=2,3 out=other/${n}", "a sweep takes one folder"),
        ("wrappers=[{_target_:3}]", "1 of 1 jobs failed"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            cli(f"-m {TINY} {options}")
