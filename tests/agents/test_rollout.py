"""The rollout agent, with a table in float64, against each method's textbook recursion."""

import numpy as np
import pytest
import torch

from tests import oracles, runs

pytestmark = pytest.mark.usefixtures("float64")
WALK = "env=torchtrace/RandomWalk-v0 env_kwargs.states=3 env_kwargs.max_episode_steps=4 net=linear gamma=0.9"
SETTINGS = "num_envs=3 rollout=6 epochs=2 lam=0.7 epsilon.start=0.4 epsilon.end=0.4 lr=0.5 lr_final=1"
TARGET = "target_policy=epsilon_greedy target_epsilon=0.1"


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ("", "peng"),
        (f"method=retrace {TARGET}", "retrace"),
        (f"method=tree_backup {TARGET}", "tree_backup"),
        (f"method=q_sigma {TARGET}", "control_variate"),
    ],
)
def test_each_rollout_is_fitted_to_the_returns_of_the_values_that_it_acted_on(options, method):
    run = runs.start(f"algo=pqn {WALK} {SETTINGS} optimizer=sgd batch_size=18 {options}")
    table = torch.nn.init.normal_(*runs.state(run).weights.values()).numpy().T.copy()
    now, steps = run.envs.timestep, []
    run.envs.reset(0)
    for _ in range(19):
        run.learner.step()
        row = []
        for env, action in enumerate(run.learner.actions.tolist()):
            q = table[now.obs[env]].copy()
            pi, mu = ((1 - epsilon) * np.eye(2)[q.argmax()] + epsilon / 2 for epsilon in (0.1, 0.4))
            flags = now.reward[env], now.terminated[env], now.truncated[env]
            row.append(
                (now.obs[env], now.first[env], oracles.Move(*flags, q, pi, action, mu[action], 0.9, 0.7, 0.5))
            )
        steps.append(row)
        if len(steps) == 7:
            fitted = [
                ((column[t][0], column[t][2].action), oracles.action_value_return(method, moves[t + 1 :], 2))
                for column in zip(*steps, strict=True)
                for moves in [[move for _, _, move in column]]
                for t in range(6)
                if not column[t + 1][1]
            ]
            for _ in range(2):
                before = table.copy()
                for place, target in fitted:
                    table[place] += 0.5 * (target - before[place]) / len(fitted)
            steps = steps[-1:]
        np.testing.assert_allclose(runs.state(run).weights["network.1.weight"].T, table, atol=1e-10)
        run.envs.step(run.learner.actions)


def test_each_epoch_takes_each_step_once():
    run = runs.build(f"algo=pqn {WALK} {SETTINGS} batch_size=6")
    runs.advance(run, 20)
    first, second = runs.state(run).order.view(2, 18).tolist()
    assert sorted(first) == sorted(second) == list(range(18))
    assert first != second
