"""The replay agent's own bookkeeping, against plain loops."""

import pytest
import torch
from torch.testing import assert_close

from tests import runs
from torchtrace import NStepReplayBuffer
from torchtrace.draws import Random
from torchtrace.replay import ring

STACK = "wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:3,padding_type:zero}]"


@pytest.mark.parametrize("mode", ["eager", "false"])
@pytest.mark.parametrize("options", ["n=3", "n=12", f"n=3 num_envs=3 {STACK}", "n=inf num_envs=2"])
def test_the_agents_ring_holds_what_the_buffer_would(options, mode, monkeypatch):
    monkeypatch.setattr(ring, "_BYTES_OF_OPENINGS", 1)  # so that the openings must grow
    task = "env=tests.tasks:Lottery-v0 +env_kwargs.space=float64 +env_kwargs.max_episode_steps=3"
    run = runs.start(f"{task} {options} buffer_size=60 compile={mode}")
    envs, now, room = run.config.num_envs, run.envs.timestep, len(runs.state(run).ring.expiries)
    buffer = NStepReplayBuffer(60, run.config.n, num_envs=envs, autoreset_mode="disabled")
    run.advance(0)
    while run.envs.steps < 150:
        obs, action, mu = now.obs.copy(), run.learner.actions.copy(), runs.state(run).mu.clone()
        run.envs.step(action)
        run.learner.step()
        buffer.add(
            obs,
            action,
            now.reward,
            now.obs,
            now.terminated,
            now.truncated,
            mu,
            next_mask=now.mask,
            active=~now.first,
        )
    kept = torch.arange(buffer.added - 60, buffer.added)
    windows = run.agent.storage.windows(runs.state(run).ring, kept, run.config.n)
    expected = buffer.windows(kept)
    assert_close(windows, {key: getattr(expected, key) for key in windows}, check_dtype=False)
    assert len(runs.state(run).ring.expiries) > room


@pytest.mark.parametrize(
    ("every", "target_every", "tau", "envs"), [(1, 4, 1, 1), (3, 2, 0.25, 1), (2, 3, 0.5, 5)]
)
def test_updates_and_refreshes_fall_on_their_steps(every, target_every, tau, envs):
    """All stored steps are alike, so the one value follows v ← v + α(1 + γv̄ − v), whichever are drawn."""
    task = (
        "env=tests.tasks:Rest-v0 net=linear algo=dqn optimizer=sgd lr=0.3 lr_final=1 gamma=0.9 batch_size=2"
    )
    run = runs.build(
        f"{task} learning_starts=7 update_every={every} target_every={target_every} "
        f"target_tau={tau} num_envs={envs}"
    )
    runs.advance(run, 40)
    value = target = 0
    for step in range(7, 41):
        value += 0.3 * (1 + 0.9 * target - value) * (step % every == 0)
        target += tau * (value - target) * (step % target_every == 0)
    assert runs.weights(run).item() == pytest.approx(value)


def test_prioritised_replay_draws_the_steps_with_errors(tmp_path):
    options = (
        "env=tests.tasks:Corridor-v0 +env_kwargs.actions=1 algo=dqn net=linear gamma=0 learning_starts=1"
    )
    run = runs.build(f"{options} prioritized=true priority_exponent=0.5 optimizer=sgd lr=1e-9 buffer_size=40")
    runs.state(run).weights["network.1.weight"][0] = 1 - torch.tensor([0, 0, 4, 0, 9, 0, 0])
    runs.advance(run, 36)
    masses = runs.state(run).priorities.sums[0]
    assert_close(masses[:30].view(5, 6), (torch.tensor([0, 0, 4, 0, 9, 0]) + 1e-3).sqrt().expand(5, 6))
    starts, _ = runs.state(run).priorities.sample(Random(torch.tensor(0)).uniform(2, 20_000, 1), 0, 40, 1.0)
    assert_close(starts.bincount(minlength=36) / 20_000, masses[:36] / masses.sum(), rtol=0, atol=0.01)


def test_random_numbers_are_splitmix64s_and_have_their_distributions():
    # The generator's first outputs from the seed 0, as Vigna's reference code gives them.
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert Random(torch.tensor(1)).uniform(3).tolist() == [((bits >> 41) + 0.5) / 2**23 for bits in published]
    random = Random(torch.tensor(2**61))
    draws = [
        random.uniform(40_000),
        random.exponential(40_000),
        random.normal(40_000),
        random.integers(3, 40_000),
    ]
    together = torch.stack(draws).double()
    assert together.mean(1).tolist() == pytest.approx([0.5, 1, 0, 1], abs=0.02)
    assert_close(together.cov(), torch.tensor([1 / 12, 1, 1, 2 / 3]).diag().double(), rtol=0, atol=0.03)
    assert random.position == 2**61 + 160_000


@pytest.mark.parametrize("algo", ["dqn n=4 double_q=true", "sarsa", "expected_sarsa"])
def test_evaluating_only_the_last_state_changes_no_update(algo, float64):
    options = f"algo={algo} learning_starts=10 env=tests.tasks:Lottery-v0 batch_size=16"
    short, whole = runs.build(options), runs.build(options)
    assert short.agent.last_only
    assert not runs.build(f"{options} lam=0.9").agent.last_only
    whole.agent.last_only = False
    assert runs.advance(short, 50) == runs.advance(whole, 50)
    torch.testing.assert_close(runs.weights(short), runs.weights(whole))
