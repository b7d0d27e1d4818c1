import io

import numpy as np
import pytest
import torch

from torchtrace import EpsilonGreedy, NStepReplayBuffer, returns


def worth(obs):
    """A network with one action, for observations of the form (id, value)."""
    return obs[:, 1:]


def add_episode(buffer, rewards, value, terminated=False, truncated=False, start=0):
    for t, reward in enumerate(rewards, start):
        last = t == start + len(rewards) - 1
        buffer.add([t, value], 0, reward, [t + 1, value], last and terminated, last and truncated, mu=1.0)


def targets_by_start(buffer):
    batch = buffer.sample(300)
    targets = batch.targets(returns.q_sigma, worth, EpsilonGreedy(0.1), sigma=0.5)
    return dict(sorted(zip(batch.obs[:, 0].tolist(), targets.tolist(), strict=True)))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"terminated": True}, [5, 6, 8, 8]),
        ({"terminated": True, "truncated": True}, [5, 6, 8, 8]),
        ({"truncated": True}, [5, 8, 12, 16]),
        pytest.param({}, [5, 8, 12, 16], id="reset without a flag"),
    ],
)
def test_episodes_never_mix(flags, expected):
    buffer = NStepReplayBuffer(100, n=3, gamma=0.5, seed=0)
    add_episode(buffer, [1, 2, 4, 8], 16.0, **flags)
    add_episode(buffer, [100] * 3, 1000.0, start=10)
    assert list(targets_by_start(buffer).values())[:4] == expected


@pytest.mark.parametrize("n", [1, 3, 10, None])
def test_every_step_of_an_episode_can_start_a_window(n):
    buffer = NStepReplayBuffer(4, n=n, gamma=0.5, seed=0)
    add_episode(buffer, [1, 2, 4, 8], 16.0, terminated=True)
    assert list(targets_by_start(buffer)) == [0, 1, 2, 3]


def test_windows_stop_at_the_write_position():
    buffer = NStepReplayBuffer(4, n=3, gamma=0.5, seed=0)
    add_episode(buffer, [1, 2, 3, 4, 5, 6], 16.0)
    assert len(buffer) == 4
    assert targets_by_start(buffer) == {2: 8.25, 3: 10, 4: 12, 5: 14}


def test_environments_never_mix():
    buffer = NStepReplayBuffer(100, n=3, gamma=0.5, num_envs=2)
    for _ in range(4):
        buffer.add(np.zeros((2, 2)), [0, 0], [1, 100], np.zeros((2, 2)), [False] * 2, [False] * 2)
    assert buffer.windows([0, 1]).targets(returns.peng, worth).tolist() == [1.75, 175]


def test_targets_use_the_network_as_it_is_when_asked():
    buffer, net = NStepReplayBuffer(10, n=1, gamma=0.5), torch.nn.Linear(2, 3)
    buffer.add(np.zeros(2), 0, 1.0, np.zeros(2), False, False)
    batch = buffer.sample(1)
    torch.nn.init.constant_(net.bias, 6)
    target = batch.targets(returns.peng, net)
    assert target.tolist() == [4]
    assert not target.requires_grad


def test_an_observation_that_the_environment_reuses_is_copied():
    buffer, obs = NStepReplayBuffer(10), np.zeros(2)
    buffer.add(obs, 0, 0.0, obs, False, False)
    obs += 5
    assert buffer.sample(1).obs.tolist() == [[0, 0]]


def test_a_saved_buffer_continues_exactly():
    buffer, restored = NStepReplayBuffer(7, n=3, seed=1), NStepReplayBuffer(7, n=3, seed=2)
    for start in range(0, 200, 10):
        add_episode(buffer, [start, 1], 3.0, truncated=start % 20 == 0, start=start)
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (buffer, restored):
        add_episode(each, [5, 6], 3.0, start=192)
    torch.testing.assert_close(restored.sample(50), buffer.sample(50), rtol=0, atol=0)
    with pytest.raises(ValueError, match="capacity"):
        NStepReplayBuffer(8).load_state_dict(buffer.state_dict())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mu": 0.0}, "mu is the probability"),
        ({"mu": None}, "mu must be given with every step"),
        ({"reward": np.nan}, "reward must be finite"),
        ({"reward": [1, 2]}, "set num_envs"),
        ({"action": 0.5}, "action does not fit int64"),
        ({"action": -1}, "action must be an index"),
        ({"extras": {"h": 1}}, "extras must be given with every step"),
        ({"next_obs": [1, 2, 3]}, "next_obs has shape"),
        ({"next_obs": [0.5, 1]}, "does not fit int64"),
    ],
)
def test_a_bad_step_is_refused_whole(change, cause):
    buffer = NStepReplayBuffer(10)
    step = {
        "obs": [0, 0],
        "action": 0,
        "reward": 1,
        "next_obs": [0, 0],
        "terminated": False,
        "truncated": False,
        "mu": 0.5,
    }
    buffer.add(**step)
    with pytest.raises(ValueError, match=cause):
        buffer.add(**{**step, **change})
    assert len(buffer) == 1


def test_what_is_missing_is_never_assumed():
    buffer = NStepReplayBuffer(10)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.add([0.0, 0.0], 0, 1, [0.0, 0.0], False, False)
    with pytest.raises(ValueError, match=r"returns\.peng"):
        buffer.sample(1).targets(returns.n_step_return, lambda obs: obs)
    with pytest.raises(ValueError, match="pass mu= to add"):
        buffer.sample(1).targets(returns.retrace, worth, EpsilonGreedy(0.1))


def test_sigma_may_be_a_function_of_the_state_or_of_the_state_and_action():
    buffer, net, policy = NStepReplayBuffer(50, n=3, seed=0), torch.nn.Linear(1, 2), EpsilonGreedy(0.5)
    for t in range(20):
        buffer.add([t / 20], t % 2, 1.0, [(t + 1) / 20], False, False, mu=0.4)
    batch = buffer.sample(8)
    for function, values in [
        (lambda obs: obs, batch.next_obs[..., 0]),
        (lambda obs, action: action == 1, batch.next_action.float()),
    ]:
        expected = returns.q_sigma(batch.trajectory(net, policy), gamma=0.99, sigma=values)[:, 0]
        assert torch.equal(batch.targets(returns.q_sigma, net, policy, sigma=function), expected)
    with pytest.raises(ValueError, match="biased"):
        batch.targets(returns.q_sigma, net, policy, sigma=lambda obs, action: action, form="sampled")


@pytest.mark.parametrize("envs", [None, 2])
def test_observations_that_never_join_up_are_refused_unless_first_is_given(envs):
    def fill(**first_of):
        buffer = NStepReplayBuffer(100, n=3, gamma=1, num_envs=envs, autoreset_mode="disabled")
        for t in range(20):
            step = dict(
                obs=[t + 0.01, 0],
                action=0,
                reward=1,
                next_obs=[t + 1.0, 0],
                terminated=False,
                truncated=False,
            )
            step |= {name: rule(t) for name, rule in first_of.items()}
            buffer.add(**{name: [value] * envs if envs else value for name, value in step.items()})
        return buffer.windows(np.arange(12) * (envs or 1)).targets(returns.peng, worth).tolist()

    with pytest.raises(ValueError, match="pass first="):
        fill()
    assert fill(first=lambda t: t in (0, 10)) == [3] * 8 + [2, 1, 3, 3]


def test_a_batchs_memory_is_used_again_only_once_nothing_holds_it():
    buffer, frames = (
        NStepReplayBuffer(64, n=2, seed=0),
        np.arange(65, dtype=np.uint8).repeat(9999).reshape(65, -1),
    )
    buffer.extend(frames[:-1], np.zeros(64, int), np.zeros(64), frames[1:], False, False)
    kept, addresses = [], set()
    for round in range(12):
        batch = buffer.sample(32)
        addresses.add(batch.obs.data_ptr())
        if round < 3:  # as a tensor, a slice and a NumPy view
            kept.append((batch.indices, [batch.obs, batch.obs[:, 5:], batch.obs.numpy()[:, ::2]][round]))
    assert [obs[:, 0].tolist() for _, obs in kept] == [indices.tolist() for indices, _ in kept]
    assert len(addresses) == 5
