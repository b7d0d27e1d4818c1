"""Networks with memory, in float64, against backpropagation through whole episodes."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests import oracles, runs
from torchtrace import RTU
from torchtrace.agents.parts.windows import Fit
from torchtrace.training.loading import load_policy

pytestmark = pytest.mark.usefixtures("float64")
RAW = "normalize.observations=false normalize.rewards=false gamma=0.9"
SMALL = "net.hidden=[5] net.units=3"
NETS = [f"net=rtu {SMALL}", f"net=gru {SMALL}", "net=tests.parts.LSTM"]


def rtu_by_definition(cell, inputs):
    r, h, outputs = (-cell.nu.exp()).exp(), 0, []
    for x in inputs:
        u = torch.complex(x @ cell.real.T, x @ cell.imaginary.T)
        h = torch.polar(r, cell.omega.exp()) * h + (1 - r**2).sqrt() * u
        outputs.append(torch.cat([h.real, h.imag], -1))
    return outputs


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize("carries", [True, False])
def test_rtu_gradients_equal_backpropagation_through_time(batch, carries):
    cell, inputs, memory = RTU(4, 5, longest=20, carries_gradients=carries), torch.randn(12, *batch, 4), None
    for x, expected in zip(inputs, rtu_by_definition(cell, inputs), strict=True):
        outputs, memory = cell(x, memory)
        mix = torch.randn_like(outputs)
        assert_close(outputs, expected)
        assert_close(
            *(
                torch.autograd.grad(
                    (mix * each.tanh()).sum(),
                    list(cell.parameters()),
                    retain_graph=True,
                    materialize_grads=True,
                )
                for each in (outputs, expected)
            )
        )


def test_an_rtu_keeps_no_graph_and_gives_its_input_one_step():
    cell, x = RTU(2, 3), torch.randn(2, 2, requires_grad=True)
    outputs, memory = cell(x[1], cell(x[0])[1])
    assert not any(part.requires_grad for pair in memory for part in pair)
    expected = torch.autograd.grad(rtu_by_definition(cell, x)[1].sum(), x)[0]
    assert_close(torch.autograd.grad(outputs.sum(), x)[0], expected * torch.tensor([[0], [1]]))


def along(network, weights, steps):
    """The outputs for a whole episode, from no memory."""
    memory, outputs = None, []
    for now, _ in steps:
        output, memory = network.advance(weights, now.obs.double(), memory)
        outputs.append(output[0])
    return torch.stack(outputs)


def test_traces_with_an_rtu_follow_the_gradient_through_the_episode():
    options = f"algo=sarsa_lambda {NETS[0]} {RAW} optimizer=td_lambda lam=0.7 lr=1e-9 lr_final=1"
    run = runs.start(options)
    through_time = runs.build(f"algo=sarsa {NETS[0]}").agent.network
    for seed in range(3):
        weights = {key: w.clone().requires_grad_() for key, w in runs.state(run).weights.items()}
        steps = runs.episode(run, seed)
        q = along(through_time, weights, steps)[range(len(steps)), [action for _, action in steps]]
        values, rewards = [*q.tolist()[1:-1], 0], [1] * (len(steps) - 1)
        targets = [
            oracles.truncated_lambda_return(rewards[t:], values[t:], 0.9, 0.7) for t in range(len(rewards))
        ]
        grads = torch.autograd.grad(
            -0.5 * (torch.tensor(targets) - q[:-1]).square().sum(), list(weights.values())
        )
        updates = [(w - weights[key]) / 1e-9 for key, w in runs.state(run).weights.items()]
        assert_close(updates, list(grads), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize(("burn_in", "weights_have_changed"), [(0, False), (2, False), (7, True)])
@pytest.mark.parametrize(("algo", "method"), [("tree_backup", "tree_backup"), ("qsigma", "control_variate")])
def test_a_replayed_sequence_has_the_errors_of_the_whole_episode(
    net, burn_in, weights_have_changed, algo, method, monkeypatch
):
    """Stored memory is exact while the weights stand. After that, it takes a burn-in from the start."""
    task = "env_kwargs.max_episode_steps=8 epsilon.start=1 epsilon.end=1 target_policy=epsilon_greedy"
    run = runs.start(f"algo={algo} n=3 {net} {RAW} {task} sequence=5 burn_in={burn_in} batch_size=40")
    episodes, agent, state = [runs.episode(run, seed) for seed in range(2)], run.agent, runs.state(run)
    if weights_have_changed:
        for key, weight in state.weights.items():
            state.target[key].copy_(weight.add_(torch.randn_like(weight) / 9))

    expected = []
    for steps in episodes:
        q = along(agent.network, state.weights, steps).numpy()
        moves = [
            oracles.Move(1, bool(now.terminated), bool(now.truncated), q[t], pi, action, 0.5, 0.9, 1, 0.5)
            for t, (now, action) in enumerate(steps)
            for pi in [0.95 * np.eye(2)[q[t].argmax()] + 0.025]
        ][1:]
        for start in range(len(moves)):
            end = min(start + 5, len(moves))
            targets = [
                oracles.action_value_return(method, moves[t : min(t + 3, end)], 2) for t in range(start, end)
            ]
            expected.append([target - q[t, steps[t][1]] for t, target in enumerate(targets, start)])

    fits, loss, batches, sample = [], Fit.loss, [], agent._sample
    monkeypatch.setattr(Fit, "loss", lambda fit, *others: fits.append(fit) or loss(fit, *others))
    monkeypatch.setattr(agent, "_sample", lambda *given: batches.append(sample(*given)) or batches[-1])
    agent.fit(state, run.learner._inputs(run.learner.state))
    for start, valid, errors in zip(batches[0].indices, batches[0].valid, fits[0].td_error, strict=True):
        assert errors[valid].tolist() == pytest.approx(expected[start], abs=1e-9)


@pytest.mark.parametrize("net", NETS)
def test_each_environments_memory_starts_again_with_its_episode(net):
    run = runs.start(f"algo=q_lambda {net} {RAW} num_envs=3 lr=1e-12")
    network, memories, starts = run.agent.network, [None] * 3, 0
    for step in range(0, 150, 3):
        run.advance(run.envs.steps + bool(step))
        for row, (obs, first) in enumerate(zip(run.envs.timestep.obs, run.envs.timestep.first, strict=True)):
            inputs, starts = torch.tensor(obs[None]).double(), starts + first
            memories[row] = network.advance(
                runs.state(run).weights, inputs, None if first else memories[row]
            )[1]
            held = torch.utils._pytree.tree_map(lambda m, row=row: m[row : row + 1], run.learner.state.memory)
            assert_close(held["network"], memories[row])
    assert starts > 4


def test_a_loaded_policy_remembers_until_it_is_reset(tmp_path):
    run, _ = runs.train(f"algo=q_lambda {NETS[0]} {RAW} steps=30 evaluation.episodes=1", tmp_path)
    policy, steps = load_policy(tmp_path), runs.episode(runs.start("algo=q_lambda"), 0)
    expected = along(run.agent.network, runs.state(run).weights, steps)
    for _ in range(2):
        policy.reset()
        for (now, _), q in zip(steps, expected, strict=True):
            np.testing.assert_allclose(policy.values(now.obs[0]), q, atol=1e-9)
            assert policy(now.obs[0].numpy()) == q.argmax()


@pytest.mark.parametrize("twin", [True, False])
def test_feedback_is_the_last_action_and_reward(twin):
    run = runs.start(f"algo=q_lambda env=torchtrace/Umbrella-v0 feedback=true {RAW} tensor_env={twin}")
    seen = []
    for step in range(1, 8):
        run.advance(step)
        seen.append((runs.state(run).obs["action"].item(), runs.state(run).action.item()))
        assert abs(runs.state(run).obs["reward"].item()) == 1
    assert [given for given, _ in seen[1:]] == [chosen for _, chosen in seen[:-1]]
