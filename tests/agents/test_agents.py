import pytest
import torch

from tests import runs

CORRIDOR = "env=tests.tasks:Corridor-v0 normalize.rewards=false gamma=0.5"


@pytest.mark.parametrize(("n", "target"), [(4, 1.875), (2, 1.5), (1, 1)])
def test_n_reaches_the_target(n, target):
    options = f"algo=qsigma n={n} online=true optimizer=sgd lr=1 lr_final=1 {CORRIDOR} +env_kwargs.actions=1"
    run = runs.build(options)
    runs.advance(run, n)
    assert runs.values(run, [0]).item() == target
    assert run.learner.metrics()["traces/backup_length"] == n


@pytest.mark.parametrize(
    "algo",
    ["sarsa_lambda", "q_lambda trace=dutch"]
    + [f"{name} learning_starts=1 target_every=20 lr=0.01" for name in ("qsigma", "sarsa", "tree_backup")],
)
@pytest.mark.parametrize(
    ("ending", "last_value"), [("+env_kwargs.length=2", 1), ("+env_kwargs.max_episode_steps=2", None)]
)
def test_a_termination_is_worth_nothing_and_a_time_limit_bootstraps(algo, ending, last_value):
    run = runs.build(f"algo={algo} {CORRIDOR} {ending} +env_kwargs.actions=1 steps=300 net.hidden=[16]")
    runs.advance(run, 300)
    first, second, final = runs.values(run, torch.arange(3))[:, 0].tolist()
    assert second == pytest.approx(last_value or 1 + 0.5 * final, abs=0.05)
    assert first == pytest.approx(1 + 0.5 * second, abs=0.05)


def test_watkins_cuts_as_often_as_it_explores():
    run = runs.build("algo=q_lambda epsilon.start=0.5 epsilon.end=0.5 steps=600")
    runs.advance(run, 600)
    metrics = run.learner.metrics()
    assert metrics["traces/cut_share"] == pytest.approx(0.25, abs=0.06)
    assert 1.5 < metrics["traces/backup_length"] < 1 / (1 - 0.8 * 0.75) + 0.3


@pytest.mark.parametrize("algo", ["q_lambda", "qsigma learning_starts=20", "pqn num_envs=2 rollout=5"])
def test_the_horizon_grows_to_that_of_gamma(algo):
    def weights(options):
        run = runs.build(f"algo={algo} normalize.rewards=false steps=1e12 compile=eager {options}")
        runs.advance(run, 40)
        return runs.state(run).weights

    # So early in so long a run, the discount is still at its start.
    torch.testing.assert_close(weights("gamma=0.5 horizon_growth=2"), weights("gamma=0.25"))
    run = runs.build(f"algo={algo} gamma=0.5 horizon_growth=2 steps=100")
    runs.advance(run, 50)
    share = int(run.learner.state.steps) / 100
    assert run.learner.metrics()["charts/gamma"] == pytest.approx(0.25 + 0.25 * share)


def test_sigma_follows_its_schedule():
    run = runs.build("algo=qsigma_lambda sigma=1 sigma_final=0 steps=100")
    runs.advance(run, 25)
    assert run.learner.metrics()["charts/sigma"] == 0.75
