"""Users' targets, rules, optimizers, networks and agents, on the paths that ours take."""

import logging

import pytest
import torch
from torch.testing import assert_close

import torchtrace
from examples import gated
from tests import parts, runs
from torchtrace import errors
from torchtrace.errors import UsageError
from torchtrace.report.groups import collect
from torchtrace.runtime import CompileError
from torchtrace.training.loading import load_policy

REPLAY = "algo=dqn learning_starts=10 batch_size=4"
OWN = [
    "algo=q_lambda method=examples.gated.gated_q +method_kwargs.chi=0.3",
    f"{REPLAY} n=3 method=examples.gated.gated_q",
    "algo=q_lambda optimizer.name=examples.gated.BoundedTD +optimizer.beta=0.9",
    "algo=actor_critic optimizer=examples.gated.BoundedTD num_envs=2",
    "algo=examples.gated.AdvantageLearning alpha=0.2",
    "agent=examples.gated.AdvantageLearning optimizer=obgd num_envs=2 env=tests.tasks:Lottery-v0",
    f"{REPLAY} optimizer=tests.parts.SignMomentum optimizer.beta=0.5",
    f"{REPLAY} net=tests.parts.Elaborate",
    *(f"{REPLAY} optimizer.name={name}" for name in ("NAdam", "Adagrad")),
    f"{REPLAY} optimizer=sgd optimizer.momentum=0.9 optimizer.dampening=0.5",
]
BRIEF = "log_every=20 evaluation.times=1 evaluation.episodes=1"


def both_ways(options, mode):
    done = []
    for each in ("eager", mode):
        done.append(runs.build(f"{options} compile={each} tensor_env=false"))
        runs.advance(done[-1], 50)
    assert_close(*map(runs.weights, done))
    return done[1].learner.machine.backend.mode


@pytest.mark.parametrize("options", OWN)
def test_it_is_traced_to_the_eager_result(options, float64):
    assert both_ways(options, "false") == "tape"


@pytest.mark.parametrize("options", [*OWN, f"{REPLAY} optimizer=tests.parts.CountingSGD"])
def test_it_resumes_loads_and_is_reported(options, tmp_path):
    options += f" steps=60 checkpoint_every=25 {BRIEF}"
    run, summary = runs.train(options, tmp_path / "whole")
    runs.crash_and_resume(options, tmp_path / "broken", at=40)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")
    obs = run.envs.timestep.obs
    assert_close(load_policy(tmp_path / "whole").values(obs), run.policy().values(obs))
    assert collect(tmp_path / "whole")[0][0].scores == [summary["eval_return"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *((f"{algo} net=tests.parts.Counting", "calls in Python") for algo in ("algo=q_lambda", REPLAY)),
        ("algo=q_lambda net=tests.parts.Remembering", "hidden in Python"),
        *(
            (f"{algo} net=tests.parts.Reassigning", "assigns to its buffer scale")
            for algo in ("algo=q_lambda", REPLAY)
        ),
        ("algo=q_lambda net=tests.parts.Clamping", "assigns to a tensor's .data"),
        ("algo=q_lambda net=tests.parts.Noisy", "global random generator"),
        (f"{REPLAY} optimizer=tests.parts.CountingSGD", "changes from 2 to 3"),
    ],
)
def test_python_state_gives_the_eager_result_and_one_line(options, cause, caplog, monkeypatch, float64):
    monkeypatch.setattr(
        "torchtrace.runtime.inductor.load_or_build",
        lambda graph, **_: lambda inputs: graph.module(*inputs),
    )
    errors._warn.cache_clear()
    assert both_ways(options, "auto") is False
    (line,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert cause in line
    with pytest.raises(CompileError, match=cause.split(" from ")[0]):
        runs.advance(runs.build(f"{options} compile=true"), 50)


def test_evaluation_leaves_a_networks_python_state_alone(tmp_path):
    options = f"algo=q_lambda net=tests.parts.Remembering steps=60 {BRIEF}"
    done = [runs.train(f"{options} evaluation.times={times}", tmp_path / str(times))[0] for times in (1, 4)]
    assert torch.equal(*map(runs.weights, done))


@pytest.mark.parametrize(("chi", "method"), [(0, "watkins"), (1, "peng")])
@pytest.mark.parametrize("algo", ["algo=q_lambda", f"{REPLAY} n=3"])
def test_the_gate_lies_between_watkins_and_peng(algo, chi, method, float64):
    own, ours = (
        runs.build(f"{algo} method={m}") for m in (f"examples.gated.gated_q method_kwargs.chi={chi}", method)
    )
    assert runs.advance(own, 60) == runs.advance(ours, 60)
    assert_close(runs.weights(own), runs.weights(ours))


def test_advantage_learning_is_q_lambda_at_alpha_0_and_logs_its_own_metric(float64):
    own, ours = runs.build("algo=examples.gated.AdvantageLearning alpha=0"), runs.build("algo=q_lambda")
    assert runs.advance(own, 60) == runs.advance(ours, 60)
    assert_close(runs.weights(own), runs.weights(ours))
    assert own.learner.metrics()["charts/action_gap"] > 0


@pytest.mark.parametrize(
    ("options", "key"), [(OWN[0], "method_kwargs.chi"), (OWN[2], "optimizer.beta"), (OWN[4], "alpha")]
)
def test_their_numbers_are_inputs_of_one_graph(options, key, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "torchtrace.runtime.inductor.load_or_build",
        lambda graph, **_: graphs.append(graph.module.code) or len,
    )
    for value in (1, 0.25):
        runs.advance(runs.build(f"{options} {key}={value} compile=true tensor_env=false"), 1)
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("method=os.system", "method: 'os.system' is not one of"),
        ("method=examples.gated.gated_q method_kwargs.xi=1", "method_kwargs.xi: has no effect"),
        ("method=examples.gated.gated_q method_kwargs.chi=high", "chi should be a number"),
        ("method=examples.gated.gated_q method_kwargs.chii=1", "did you mean method_kwargs.chi"),
        ("method=examples.gated.gated_q chi=1", "did you mean method_kwargs.chi"),
        ("algo=q_lambda optimizer=examples.gated.BoundedTD optimizer.bta=1", "did you mean optimizer.beta"),
        ("method=examples.gated.gated_q sigma=1", "sigma: has no effect"),
        ("algo=q_lambda optimizer=tests.parts.SignMomentum", "is not a subclass of TraceOptimizer"),
        ("optimizer=examples.gated.BoundedTD", "needs a torch optimizer"),
        ("algo=examples.gated.BoundedTD", "is not a subclass of Agent"),
        ("algo=examples.gated.AdvantageLearning alpha=2", "alpha: should be less than or equal to 1"),
        ("algo=examples.gated.AdvantageLearning alhpa=1", "did you mean alpha"),
        ("algo=examples.gated.AdvantageLearning n=4", "n: has no effect"),
        ("net=tests.parts.Plain net.hidden=[3]", "net.hidden: has no effect"),
        ("net=tests.parts.Plain net.width=3", "net.width: has no effect"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        runs.build(options)


def test_train_takes_the_parts_themselves(tmp_path):
    options = dict(steps=30, evaluation={"episodes": 1}, net=parts.Plain, optimizer={"name": gated.BoundedTD})
    result = torchtrace.train(algo="q_lambda", method=gated.gated_q, **options, out=tmp_path)
    assert (
        result.policy.config.flat().items() >= {"method": "examples.gated.target.gated_q", "lr": 1e-3}.items()
    )
    with pytest.raises(UsageError, match="cannot be saved in a config"):
        torchtrace.train(method=lambda path: None)
