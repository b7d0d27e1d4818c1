"""The buffer takes what Gymnasium gives, as it comes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from torchtrace import Greedy, NStepReplayBuffer, returns

CORRIDOR = "tests.tasks:Corridor-v0"


def corridors(mode):
    return gym.vector.SyncVectorEnv(
        [lambda: gym.make(CORRIDOR, max_episode_steps=2)] * 2, autoreset_mode=mode
    )


def collect(envs, buffer, *, with_info=True):
    obs, _ = envs.reset(seed=0)
    for _ in range(6):
        next_obs, reward, terminated, truncated, info = envs.step([0, 1])
        buffer.add(obs, [0, 1], reward, next_obs, terminated, truncated, info=info if with_info else None)
        obs = next_obs
        if envs.autoreset_mode == AutoresetMode.DISABLED and truncated.any():
            obs, _ = envs.reset(options={"reset_mask": truncated})


@pytest.mark.parametrize(
    ("mode", "episodes"),
    [(AutoresetMode.NEXT_STEP, 2), (AutoresetMode.SAME_STEP, 3), (AutoresetMode.DISABLED, 3)],
)
def test_each_autoreset_mode(mode, episodes):
    envs = corridors(mode)
    buffer = NStepReplayBuffer(
        100, n=3, gamma=0.5, num_envs=2, autoreset_mode=envs.metadata["autoreset_mode"]
    )
    collect(envs, buffer)
    batch = buffer.windows(range(len(buffer)))
    assert batch.obs.tolist() == [0, 0, 1, 1] * episodes
    # The final observation is 2, and worth 16.
    assert batch.targets(returns.peng, lambda obs: 8.0 * obs[:, None]).tolist() == [5.5, 5.5, 9, 9] * episodes


@pytest.mark.parametrize(
    ("declared", "cause"), [("next_step", "autoreset_mode="), ("same_step", "pass info=")]
)
def test_same_step_without_its_info_is_refused(declared, cause):
    with pytest.raises(ValueError, match=cause):
        collect(
            corridors(AutoresetMode.SAME_STEP),
            NStepReplayBuffer(9, num_envs=2, autoreset_mode=declared),
            with_info=False,
        )


def test_masks_come_from_the_final_info_in_same_step_mode():
    taxi = lambda: gym.make("Taxi-v4", max_episode_steps=1)  # noqa: E731
    envs = gym.vector.SyncVectorEnv([taxi] * 8, autoreset_mode=AutoresetMode.SAME_STEP)
    buffer, (obs, _) = NStepReplayBuffer(99, num_envs=8, autoreset_mode="same_step"), envs.reset(seed=0)
    next_obs, *outcome, info = envs.step([0] * 8)
    buffer.add(obs, [0] * 8, outcome[0], next_obs, *outcome[1:], info=info)
    batch = buffer.windows(range(8))
    expected = [envs.envs[0].unwrapped.action_mask(state) for state in batch.next_obs[:, 0].tolist()]
    np.testing.assert_array_equal(batch.next_mask[:, 0], expected)


def test_a_stack_never_reaches_into_the_last_episode():
    buffer = NStepReplayBuffer(3, frame_stack=2)
    for obs, next_obs, truncated in [
        ([0, 1], [1, 2], False),
        ([1, 2], [2, 3], True),
        ([0, 7], [7, 8], False),
        ([7, 8], [8, 9], False),
    ]:
        buffer.add(obs, 0, 0.0, next_obs, False, truncated)
    assert buffer.windows([1, 2, 3]).obs.tolist() == [[1, 2], [0, 7], [7, 8]]
    with pytest.raises(ValueError, match="moved on by one frame"):
        buffer.add([8, 9], 0, 0.0, [5, 5], False, False)


def test_each_frame_is_stored_once_in_its_own_dtype():
    buffer = NStepReplayBuffer(200, frame_stack=4)
    frames = np.random.default_rng(0).integers(0, 255, (300, 84, 84), np.uint8)
    for t in range(250):
        buffer.add(frames[t : t + 4], 0, 0.0, frames[t + 1 : t + 5], False, False)
    saved = buffer.state_dict()["contents"]["ring"]
    assert (
        sum(t.untyped_storage().nbytes() for t in (*saved["frames"], saved["openings"][0]["head"]))
        < 215 * 84 * 84
    )
    assert torch.equal(buffer.windows([50]).obs[0], torch.from_numpy(frames[50:54]))


def test_a_capacity_beyond_memory_is_refused_before_allocation():
    with pytest.raises(MemoryError, match=r"needs 7\d+\.\d GB"):
        NStepReplayBuffer(1e10, priority_exponent=0.5).add(
            np.zeros((84, 84), np.uint8), 0, 0, np.zeros((84, 84), np.uint8), False, False
        )


@pytest.mark.parametrize(("method", "policy"), [(returns.peng, None), (returns.tree_backup, Greedy())])
def test_double_q_picks_with_one_network_and_values_with_the_other(method, policy):
    buffer = NStepReplayBuffer(1, gamma=0.5)
    buffer.add(0, 0, 1.0, 0, False, False)
    target, online = (lambda obs, q=q: torch.tensor([q]) for q in ([2.0, 8], [5.0, 1]))
    assert buffer.sample(1).targets(method, target, policy, online_net=online) == 2


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_storage_on_a_device(device):
    buffer = NStepReplayBuffer(40, n=2, frame_stack=2, device=device)
    for t in range(50):
        buffer.add([0.0, t], 0, 1.0, [t, -1.0], True, False)
    batch = buffer.windows([20, 49])
    assert batch.obs.device.type == batch.reward.device.type == device
    assert batch.next_obs.shape == (2, 2, 2)
    assert device == "meta" or batch.obs.tolist() == [[0, 20], [0, 49]]
