"""The chains, played through Gymnasium by policies whose returns are known."""

import gymnasium as gym
import numpy as np
import pytest

import torchtrace.envs  # noqa: F401


def play(name, choose, seed=0, **kwargs):
    env = gym.make(f"torchtrace/{name}-v0", **kwargs)
    seen, rewards, ended = [env.reset(seed=seed)[0]], [], False
    while not ended:
        obs, reward, ended, _, _ = env.step(int(choose(seen)))
        assert obs in env.observation_space
        seen, rewards = [*seen, obs], [*rewards, reward]
    return np.array(seen), rewards


@pytest.mark.parametrize("length", [1, 7])
def test_only_the_first_action_decides_the_umbrellas_last_reward(length):
    others = []
    for seed in range(20):
        for is_right in (True, False):

            def choose(seen, is_right=is_right):
                return (seen[0][0] == is_right) == (len(seen) == 1)

            seen, rewards = play("Umbrella", choose, seed, length=length, distractors=3)
            assert seen.shape == (length + 1, 6)
            assert rewards[-1] == (1 if is_right else -1)
        others += rewards[:-1]
    assert length == 1 or (set(others) == {-1, 1} and abs(np.mean(others)) < 0.3)


@pytest.mark.parametrize(("chain", "payday"), list(enumerate([1, 3, 10, 30, 100])))
def test_each_chain_pays_once_on_its_day(chain, payday):
    rewards = play("DiscountingChain", lambda seen: chain if len(seen) == 1 else 0, best=3)[1]
    assert rewards == [(1.1 if chain == 3 else 1) * (step == payday) for step in range(1, 101)]


@pytest.mark.parametrize("length", [1, 9])
def test_the_memory_chain_shows_its_bit_only_at_the_start(length):
    games = [play("MemoryChain", lambda seen: seen[0][0] > 0, seed, length=length) for seed in range(8)]
    assert {seen[0, 0] for seen, _ in games} == {-1, 1}
    for seen, rewards in games:
        assert rewards == [0] * length + [1]
        assert not seen[1:, 0].any()


def test_cartpole_without_velocities_is_cartpole():
    ours, theirs = gym.make("torchtrace/PositionOnlyCartPole-v0"), gym.make("CartPole-v1")
    ours.reset(seed=0)
    theirs.reset(seed=0)
    theirs.unwrapped.state = ours.unwrapped.state.copy()
    for action in (0, 1, 1, 0, 1):
        np.testing.assert_allclose(ours.step(action)[0], theirs.step(action)[0][::2], rtol=1e-6)
