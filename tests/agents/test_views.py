"""The agents, with tables in float64, against the book's algorithms replayed on the same experience."""

import numpy as np
import pytest
import torch

from tests import oracles, runs
from torchtrace.spaces import TimeStep

pytestmark = pytest.mark.usefixtures("float64")
GAMMA, LAM, EPSILON = 0.9, 0.7, 0.4
WALK = f"env=torchtrace/RandomWalk-v0 +env_kwargs.states=5 net=linear gamma={GAMMA} lr_final=1 steps=999"
EXPLORE = f"epsilon.start={EPSILON} epsilon.end={EPSILON}"
endings = pytest.mark.parametrize("ending", ["", "+env_kwargs.max_episode_steps=5"])


def episodes_of(options, count=5):
    """Run from a random table. Yield each episode's steps, and the table before each step and at the end."""
    run = runs.start(f"{WALK} {options}")
    torch.nn.init.normal_(*runs.state(run).weights.values())

    def table():
        return runs.state(run).weights["network.1.weight"].numpy().T.copy()

    def act():
        run.learner.step()
        return TimeStep(
            *(None if part is None else part.item() for part in run.envs.timestep)
        ), run.learner.actions.item()

    for episode in range(count):
        run.envs.reset(episode)
        steps, tables, (now, action) = [], [table()], act()
        while not (now.terminated or now.truncated):
            run.envs.step(run.learner.actions)
            before, taken, (now, action) = now, action, act()
            steps.append((before.obs, taken, now, action))
            tables.append(table())
        yield steps, tables


def move(now, next_action, table, target_epsilon=0.1):
    greedy = np.eye(2)[table[now.obs].argmax()]
    pi, mu = ((1 - epsilon) * greedy + epsilon / 2 for epsilon in (target_epsilon, EPSILON))
    ahead = (table[now.obs].copy(), pi, next_action, mu[next_action])
    return oracles.Move(now.reward, now.terminated, now.truncated, *ahead, GAMMA, LAM, 0.5)


TARGET = "target_policy=epsilon_greedy target_epsilon=0.1"
BACKWARD = {
    "sarsa": f"algo=sarsa_lambda {TARGET}",
    "watkins": "algo=q_lambda",
    "tree_backup": f"algo=tree_backup_lambda {TARGET}",
    "control_variate": f"algo=qsigma_lambda {TARGET} rho_max=inf",
    "sampled": f"algo=qsigma_lambda {TARGET} rho_max=inf form=sampled",
}
OTHER_BASELINES = {
    "peng": "algo=q_lambda method=peng",
    "expected_sarsa": f"algo=q_lambda method=expected_sarsa {TARGET}",
}


@endings
@pytest.mark.parametrize("method", BACKWARD | OTHER_BASELINES)
def test_accumulating_traces_with_frozen_weights_equal_the_forward_view(method, ending):
    tiny = 1e-8  # The weights are as good as frozen, and their change over this is the sum of the updates.
    options = (
        f"{(BACKWARD | OTHER_BASELINES)[method]} {EXPLORE} {ending} optimizer=td_lambda lam={LAM} lr={tiny}"
    )
    for steps, tables in episodes_of(options):
        moves, expected = [move(*step[2:], tables[0]) for step in steps], np.zeros((7, 2))
        for t, (state, action, _, _) in enumerate(steps):
            expected[state, action] += (
                oracles.action_value_return(method, moves[t:]) - tables[0][state, action]
            )
        np.testing.assert_allclose((tables[-1] - tables[0]) / tiny, expected, rtol=0, atol=1e-5)


@endings
@pytest.mark.parametrize("method", BACKWARD)
def test_dutch_traces_equal_the_online_forward_view(method, ending):
    options = f"{BACKWARD[method]} {EXPLORE} {ending} optimizer=td_lambda trace=dutch lam={LAM} lr=0.3"
    for steps, tables in episodes_of(options):
        moves = [move(*step[2:], table) for step, table in zip(steps, tables, strict=False)]
        for horizon in range(1, len(steps) + 1):
            table = tables[0].copy()
            for t, (state, action, _, _) in enumerate(steps[:horizon]):
                target = oracles.action_value_return(method, moves[t:horizon])
                table[state, action] += 0.3 * (target - table[state, action])
            np.testing.assert_allclose(tables[horizon], table, rtol=0, atol=1e-10)


@endings
@pytest.mark.parametrize("n", [1, 3, "inf"])
@pytest.mark.parametrize("algo", ["sarsa", "tree_backup", "sarsa importance_sampling=true"])
def test_online_n_step_control_updates_each_step_once_and_in_order(algo, n, ending):
    options = f"algo={algo} online=true n={n} {TARGET} {EXPLORE} {ending} optimizer=sgd lr=0.3"
    options += f" lam={LAM}" * (n != 1)
    for steps, tables in episodes_of(options):
        table = tables[0].copy()
        taken_with = [move(*s[2:], t).mu for s, t in zip(steps, tables, strict=False)]
        for t, (state, action, _, _) in enumerate(steps):
            moves = [move(*step[2:], table) for step in steps[t : None if n == "inf" else t + n]]
            ratios = [
                m.pi[m.action] / mu
                for m, mu in zip(moves, taken_with[t:], strict=False)
                if not (m.terminated or m.truncated)
            ]
            error = oracles.action_value_return(algo.split()[0], moves) - table[state, action]
            table[state, action] += 0.3 * (np.prod(ratios) if "importance" in algo else 1) * error
        np.testing.assert_allclose(tables[-1], table, rtol=0, atol=1e-10)


PREDICT = "optimizer=td_lambda lr=0.3"
OFF_POLICY = "behaviour_probs=[0.4,0.6] target_probs=[0.7,0.3]"


@endings
@pytest.mark.parametrize("policies", ["", OFF_POLICY])
def test_true_online_td_lambda_equals_the_online_lambda_return(ending, policies):
    backward, forward = (
        [tables for _, tables in episodes_of(f"algo={algo} {PREDICT} {policies} {ending}")]
        for algo in ("td_lambda trace=dutch", "lambda_return form=online")
    )
    np.testing.assert_allclose(np.concatenate(backward), np.concatenate(forward), rtol=0, atol=1e-10)


@endings
@pytest.mark.parametrize(
    ("algo", "n", "lam"),
    [
        ("nstep_td n=3", 3, 1),
        (f"nstep_td n=2 {OFF_POLICY}", 2, 1),
        ("nstep_td n=inf", 999, 1),
        (f"lambda_return lam={LAM}", 999, LAM),
        (f"lambda_return lam={LAM} form=truncated n=3", 3, LAM),
    ],
)
def test_forward_prediction_makes_one_update_for_each_step(algo, n, lam, ending):
    ratio = [0.7 / 0.4, 0.3 / 0.6] if OFF_POLICY in algo else [1, 1]
    for steps, tables in episodes_of(f"algo={algo} {PREDICT} {ending}"):
        table, rewards = tables[0][:, 0].copy(), [now.reward for _, _, now, _ in steps]
        reached = [
            seen[now.obs, 0] * (not now.terminated)
            for (_, _, now, _), seen in zip(steps, tables, strict=False)
        ]
        for t, (state, *_) in enumerate(steps):
            target = oracles.truncated_lambda_return(rewards[t : t + n], reached[t:], GAMMA, lam)
            table[state] += (
                0.3 * np.prod([ratio[step[1]] for step in steps[t : t + n]]) * (target - table[state])
            )
        np.testing.assert_allclose(tables[-1][:, 0], table, rtol=0, atol=1e-10)


@endings
@pytest.mark.parametrize("entropy", [0, 0.4])
def test_the_actor_critic_is_the_books_with_an_entropy_bonus(entropy, ending):
    run = runs.start(f"{WALK} algo=actor_critic {PREDICT} actor_lr=0.2 lam={LAM} entropy={entropy} {ending}")
    tables = [runs.state(run).weights[f"{name}.1.weight"] for name in ("network", "critic")]
    theta, v = (torch.nn.init.normal_(table).numpy().T.copy() for table in tables)
    now, errors = run.envs.timestep, []
    for episode in range(5):
        run.envs.reset(episode)
        run.learner.step()
        actor_trace, critic_trace = np.zeros_like(theta), np.zeros_like(v)
        while not (now.terminated or now.truncated):
            state, action = now.obs.item(), run.learner.actions.item()
            run.envs.step(run.learner.actions)
            run.learner.step()
            error = now.reward.item() + GAMMA * v[now.obs.item(), 0] * (not now.terminated) - v[state, 0]
            pi = np.exp(theta[state]) / np.exp(theta[state]).sum()
            entropy_gradient = -pi * (np.log(pi) - pi @ np.log(pi))
            actor_trace, critic_trace = GAMMA * LAM * actor_trace, GAMMA * LAM * critic_trace
            actor_trace[state] += np.eye(2)[action] - pi + entropy * np.sign(error) * entropy_gradient
            critic_trace[state] += 1
            theta, v = theta + 0.2 * error * actor_trace, v + 0.3 * error * critic_trace
            errors.append(error)
        for weight, expected in zip(tables, (theta, v), strict=True):
            np.testing.assert_allclose(weight.T, expected, rtol=0, atol=1e-10)
    assert min(errors) < 0 < max(errors)
